"""Programs after public bug reports: none is called invalid, and no fault is hidden or invented."""

import json

import numpy as np
import pytest
from real_relay import require_relay

import relay_gym
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from support import shared

REPORTS = [json.loads(line) for line in shared("reports/programs.jsonl").read_text().splitlines()]
ON_RELAY = {"agrees": "ok", "differs": "wrong-result", "fails": "compile-error"}
X, W = "Tensor[(1, 2, 2, 4), float32]", "Tensor[(4), float32]"


def array(record):
    return np.array(record["values"], record["dtype"]).reshape(record["shape"])


@pytest.fixture(params=REPORTS, ids=lambda report: report["name"])
def report(request):
    return request.param


def test_the_reference_gives_the_recorded_outputs(report):
    inputs = {name: array(record) for name, record in report["inputs"].items()}
    outputs = relay_gym.evaluate(relay_gym.parse(report["source"]), inputs)
    for got, wanted in zip(outputs, report["outputs"], strict=True):
        np.testing.assert_array_equal(got, array(wanted), strict=True)


@pytest.mark.slow
def test_the_verdict_on_relay_is_the_recorded_one(report):
    require_relay()
    found = check(relay_gym.parse(report["source"].replace("?", "2")), Pipeline("relay"))
    assert found.verdict == ON_RELAY[report["relay_0_19"]], found.message


def test_the_verdict_on_relax(report):
    found = check(relay_gym.parse(report["source"]))
    fails = report["name"] in ("half-clip", "int-power", "bool-max")
    assert found.verdict == ("compile-error" if fails else "ok"), found.message


@pytest.mark.parametrize(
    ("verdict", "arguments", "body"),
    [
        ("compile-error", "%x: Tensor[(4), int8]", "clip(%x, a_min=0f, a_max=1000f)"),
        ("ok", "%x: Tensor[(2, 3), bool]", "sum(%x, axis=[0])"),
        ("ok", f"%x: {W}", "(sum(%x, axis=[0], exclude=True), std(%x, axis=[0], exclude=True))"),
        ("ok", "%x: Tensor[(), float32]", "(sum(%x), max(%x), mean(%x))"),
        ("ok", f"%x: {X}", "strided_slice(%x, begin=[0, -9], end=[9, 9], strides=[1])"),
        ("ok", f"%x: {X}, %w: {W}", "nn.group_norm(%x, %w, %w, num_groups=2, axis=3)"),
        (
            "ok",
            f"%x: {W}, %u: {W}",
            'scatter_elements(%x, argsort(%u), %u, axis=0, reduction="mean")',
        ),
        ("unsupported", f"%x: {X}", 'nn.conv2d(%x, %x, out_layout="NHWC")'),
        (
            "unsupported",
            f"%x: {X}",
            'nn.conv2d_transpose(%x, %x, data_layout="NHWC", kernel_layout="HWOI")',
        ),
    ],
)
def test_their_siblings(verdict, arguments, body):
    found = check(relay_gym.parse(f"def @main({arguments}) {{ {body} }}"))
    assert found.verdict == verdict, found.message


def test_a_wrong_type_that_relax_infers_is_its_own_fault():
    builder = relay_gym.GraphBuilder()
    builder.call("arange", start=5, stop=0, step=-1, dtype="int32")
    assert check(builder.build()).verdict == "compile-error"
