import os

import pytest

from relay_gym.fuzz import run_campaign
from support import cli_json, require

require(os.uname().machine == "x86_64", "coverage needs x86-64")
pytestmark = pytest.mark.slow  # The first use of coverage disassembles TVM's libraries.


def test_coverage_can_be_turned_on_later_and_grows_over_resumed_runs(tmp_path):
    assert run_campaign(tmp_path, graphs=1, opset="exp,add").coverage == []
    [first] = run_campaign(tmp_path, graphs=3, opset="exp,add", coverage=True).coverage
    [record] = cli_json("fuzz", "--out", tmp_path, "--opset=exp,add", "--graphs=4", "--coverage")
    [reach] = run_campaign(tmp_path, minutes=0, opset="exp,add").coverage
    assert 30_000 < first.blocks.reached <= reach.blocks.reached < 1.5 * first.blocks.reached
    assert reach.curve[: len(first.curve)] == first.curve
    assert record["blocks"] == reach.curve[-1][1] == sum(record["blocks_by_part"]["relax"].values())
    parts = {part.name: part for part in reach.parts(".cc")}
    assert "gradient.cc" in parts["relax/transform"].files
    assert "legalize_ops.cc" not in parts["relax/transform"].never_reached
    assert len(parts["s_tir/meta_schedule"].never_reached) > 30
    page = (tmp_path / "index.html").read_text()
    assert f"{reach.blocks.reached:,} of" in page
    assert "never reached" in page


def test_check_counts_each_program_on_its_own(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.relay").write_text("def @main(%x: Tensor[(2), float32]) { exp(%x) }")
    first, second = cli_json("check", tmp_path, "--coverage", "--workers=1")
    assert first["lines"] > 10
    assert 10_000 < 0.9 * first["blocks"] < second["blocks"] < 1.1 * first["blocks"]
