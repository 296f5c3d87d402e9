import json
import re
import subprocess
import sys

import pytest

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from relay_gym.fuzz.causes import Evidence, Known, causes_of
from relay_gym.fuzz.suite import KNOWN_FAULTS, fault_beside
from relay_gym.graph.text import load
from support import ROOT

ROWS = re.findall(
    r"^\| \[([\w-]+)\]\S+ \|([^|]*)\|", (ROOT / "docs" / "known-faults.md").read_text(), re.M
)

RUN_SCRIPTS = """
import json, pathlib, runpy, sys, traceback
errors = {}
for path in pathlib.Path(sys.argv[1]).glob("*.py"):
    if path.read_text().startswith("# crash"):
        continue
    try:
        runpy.run_path(str(path))
    except Exception:
        errors[path.stem] = traceback.format_exc()
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def errors():
    """The traceback of each script that fails. They share a process, which imports TVM once."""
    command = [sys.executable, "-c", RUN_SCRIPTS, ROOT / "docs" / "faults"]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def test_every_reproducer_is_listed():
    assert {name for name, _ in ROWS} == {path.stem for path in ROOT.glob("docs/faults/*.py")}


def test_the_page_counts_the_causes_as_a_campaign_would():
    paths = sorted(ROOT.glob("docs/faults/*.relay"))
    records = list(map(fault_beside, paths))
    faults = [
        Evidence("relax", record.signature, record.blamed, record.place, load(path))
        for path, record in zip(paths, records, strict=True)
    ]
    causes = [
        [records[number - 1] for number in cause.groups]
        for cause in causes_of(faults, Known([KNOWN_FAULTS]))
    ]
    values = sum(any(r.signature.endswith(": values") for r in cause) for cause in causes)
    counted = f"{len(paths)} reproducers have {len(causes)} distinct causes, {values} of them"
    assert counted in (ROOT / "docs" / "known-faults.md").read_text()


@pytest.mark.parametrize(("name", "passes"), ROWS)
def test_a_listed_fault_is_still_there_and_its_script_shows_it(name, passes, errors):
    path = ROOT / "docs" / "faults" / name
    pipeline = Pipeline(passes=re.findall(r"[\w:]+", passes))
    report = check(load(path.with_suffix(".relay")), pipeline)
    stored, signature = fault_beside(path.with_suffix(".relay")), report.signature
    assert (stored.pipeline, stored.signature, stored.place) == (pipeline, signature, report.place)
    header = path.with_suffix(".py").read_text().partition("# Seen with")[0]
    assert signature.split() == header.replace("# ", "").split()
    if report.verdict == "crash":
        assert subprocess.run([sys.executable, path.with_suffix(".py")]).returncode < 0
        return
    symptom = signature.partition(": ")[2]
    wrong = {"values": "AssertionError: wrong result", "type": "AssertionError: got"}
    words = re.findall(r"[A-Za-z]{3,}", re.sub(r" \[\S+\]$|DTYPE", "", symptom))
    for text in [wrong[symptom]] if symptom in wrong else words:
        assert text in errors.get(name, "")
