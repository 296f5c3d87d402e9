import json
import re
import subprocess
import sys

import pytest
from kindred import programs

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from relay_gym.fuzz import Case, standalone_script
from relay_gym.fuzz.causes import Evidence, Known, causes_of
from relay_gym.fuzz.suite import KNOWN_FAULTS, fault_beside
from relay_gym.graph.text import load
from support import ROOT

ROWS = re.findall(
    r"^\| \[([\w-]+)\]\S+ \|([^|]*)\|", (ROOT / "docs/reference/known-faults.md").read_text(), re.M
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


def test_every_reproducer_is_listed():
    assert {name for name, _ in ROWS} == {path.stem for path in KNOWN_FAULTS.iterdir()}


def test_the_page_counts_the_causes_as_a_campaign_would():
    paths = sorted(KNOWN_FAULTS.glob("*.relay"))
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
    assert counted in (ROOT / "docs/reference/known-faults.md").read_text()


@pytest.mark.parametrize(("name", "passes"), ROWS)
def test_a_listed_fault_is_still_there(name, passes):
    path, pipeline = KNOWN_FAULTS / f"{name}.relay", Pipeline(passes=re.findall(r"[\w:]+", passes))
    stored, report = fault_beside(path), check(load(path), pipeline)
    assert (stored.pipeline, stored.place) == (pipeline, report.place)
    assert stored.signature == report.signature


@pytest.mark.slow
def test_the_other_signatures_of_a_fault_are_still_there():
    for name, _ in ROWS:
        found = [check(graph, Pipeline(opt_level=0)).signature for graph in programs(name)]
        assert tuple(found) == fault_beside(KNOWN_FAULTS / f"{name}.relay").also


@pytest.mark.slow
def test_the_script_of_each_fault_shows_it(tmp_path):
    """Those that do not crash share a process, which imports TVM once."""
    reports = {}
    for path in KNOWN_FAULTS.glob("*.relay"):
        graph, pipeline = load(path), fault_beside(path).pipeline
        reports[path.stem] = report = check(graph, pipeline)
        script = standalone_script(Case(graph, pipeline, 0, report))
        (tmp_path / f"{path.stem}.py").write_text(script)
    output = subprocess.check_output([sys.executable, "-c", RUN_SCRIPTS, tmp_path], text=True)
    errors = json.loads(output.splitlines()[-1])
    for name, report in reports.items():
        symptom = report.signature.partition(": ")[2]
        if report.verdict == "crash":
            assert subprocess.run([sys.executable, tmp_path / f"{name}.py"]).returncode < 0
        elif report.verdict == "wrong-result":
            said = "got" if symptom == "type" else "wrong result"
            assert f"AssertionError: {said}" in errors[name]
        else:
            words = re.findall(r"[A-Za-z]{3,}", re.sub(r" \[\S+\]$|DTYPE", "", symptom))
            assert all(word in errors[name] for word in words)
