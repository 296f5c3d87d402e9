import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from relay_gym.fuzz.suite import KNOWN_FAULTS
from release.pinning import fixture
from support import ROOT, cli, cli_json, other_build

OLD_CAMPAIGN = ROOT / "tests/release/fixtures/stored/campaign"


def suite(folder, *names):
    folder.mkdir()
    for name in names:
        for path in KNOWN_FAULTS.glob(f"{name}.*"):
            shutil.copy(path, folder)
    return folder


def outcomes(path):
    cases = ElementTree.parse(path).iter("testcase")
    return [case[0].tag for case in cases]


def test_an_old_campaign_is_a_suite_that_runs_on_its_stored_inputs(tmp_path):
    stored, changed = (shutil.copytree(OLD_CAMPAIGN, tmp_path / name) for name in "ab")
    inputs = changed / "groups/01/inputs.npz"
    np.savez(inputs, **{name: 0 * array for name, array in np.load(inputs).items()})
    first, second = cli_json("check", stored, changed, "--workers=1", status=1)
    assert (first["signature"], first["ran"]) == ("wrong-result in nn.layer_norm: values", True)
    assert second["verdict"] == "ok"


@pytest.mark.slow
def test_known_faults_pass_and_others_fail(tmp_path):
    both = suite(tmp_path / "both", "fuse-transpose-same-operand", "layer-norm-flags")
    xml, options = tmp_path / "junit.xml", ["--workers=1", "--junit", tmp_path / "junit.xml"]
    new, known = cli_json("check", both, "--known", OLD_CAMPAIGN, *options, status=1)
    assert (new["passes"], new["known"]) == (["FuseTransposeMatmul"], None)
    assert known["known"] == str(OLD_CAMPAIGN / "groups/01")
    assert outcomes(xml) == ["failure", "skipped"]
    shown = cli("check", both, "--known", "known-faults", "--passes=DeadCodeElimination", *options)
    assert "ok (fired: no pass; 100% judged)" in shown.stdout
    assert "wrong-result (known as norm-flags; 100% judged)" in shown.stdout
    assert outcomes(xml) == ["system-out", "skipped"]


@pytest.mark.slow
def test_two_builds_are_compared_in_both_directions(tmp_path):
    both = suite(tmp_path / "both", "fuse-transpose-same-operand", "layer-norm-flags")
    mine, ours = other_build(tmp_path / "mine"), sys.executable
    records = cli_json("check", both, "--python", mine, "--against", ours, "--workers=1")
    assert [record["change"] for record in records] == ["fixed", "unchanged"]
    assert records[0]["against"]["verdict"] == "compile-error"
    backwards = cli("check", both, "--against", mine, "--workers=1", status=1)
    assert "compile-error (new, was ok)" in backwards.stdout
    assert "0 fixed, 1 new, 1 unchanged" in backwards.stderr


BROKEN_NORM = """
from tvm.relax.op import nn
right = nn.layer_norm
nn.layer_norm = lambda *operands, **attrs: -right(*operands, **attrs)
"""


@pytest.mark.slow
def test_a_known_fault_does_not_cover_for_a_build_that_breaks_its_operator(tmp_path):
    campaign, broken = shutil.copytree(OLD_CAMPAIGN, tmp_path / "c"), other_build(tmp_path / "b")
    next(tmp_path.glob("b/lib/*/*/sitecustomize.py")).write_text(BROKEN_NORM)
    flags = fixture("stored")["campaign"]["flags"]
    command = ["fuzz", *flags, "--out", campaign, "--minutes=0", "--fail-on-new", "--workers=1"]
    cli(*command)
    [record] = cli_json(*command, "--python", broken, status=1)
    assert (record["faults"], record["new_causes"], record["fixed"]) == (1, 1, [])


def test_a_campaign_fails_only_on_a_new_cause(tmp_path):
    campaign, xml = shutil.copytree(OLD_CAMPAIGN, tmp_path / "campaign"), tmp_path / "junit.xml"
    flags = fixture("stored")["campaign"]["flags"]
    command = ["fuzz", *flags, "--out", campaign, "--minutes=0", "--fail-on-new", "--junit", xml]
    [record] = cli_json(*command)
    assert (record["faults"], record["causes"], record["new_causes"]) == (1, 1, 0)
    assert "Known as norm-flags" in (campaign / "index.html").read_text()
    assert outcomes(xml) == ["system-out", "skipped"]
    [record] = cli_json(*command, "--known", suite(tmp_path / "other", "resize-to-one"), status=1)
    assert record["by_cause"] == [{"groups": [1], "known": None}]
    assert outcomes(xml) == ["system-out", "failure"]
