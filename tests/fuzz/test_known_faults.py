import re

import pytest

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from relay_gym.graph.text import load
from support import ROOT

ROWS = re.findall(
    r"^\| \[([\w-]+)\]\S+ \|([^|]*)\|", (ROOT / "docs" / "known-faults.md").read_text(), re.M
)


def test_every_reproducer_is_listed():
    assert {name for name, _ in ROWS} == {path.stem for path in ROOT.glob("docs/faults/*.py")}


@pytest.mark.parametrize(("name", "passes"), ROWS)
def test_a_listed_fault_is_still_there(name, passes):
    path = ROOT / "docs" / "faults" / name
    pipeline = Pipeline(passes=re.findall(r"\w+", passes))
    signature = check(load(path.with_suffix(".relay")), pipeline).signature
    assert signature
    assert path.with_suffix(".py").read_text().startswith(f"# {signature[:40]}")
