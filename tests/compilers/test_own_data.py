"""Verdicts on the user's own inputs, and on NaN."""

import subprocess
import sys

import numpy as np
import pytest

import relay_gym
from relay_gym import Pipeline, check, fuzz
from relay_gym.compilers.oracle import Expectation
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.graph.inputs import read_inputs, with_inputs, write_inputs
from support import cli, cli_json, shared

STRICT, LAX = Pipeline(opt_level=0), Pipeline(opt_level=0, strict_nan=False)
CHAIN = "def @main(%x: Tensor[(2, 3), float32]) { exp(maximum(tanh(negative(%x)), 3f)) }"
WITH_NAN = np.array([[np.nan, 1, 2], [3, 4, 5]])


def test_a_lost_nan_is_wrong_only_if_strict():
    graph = relay_gym.load(shared("reports/lost-nan.relay"))
    assert (check(graph, LAX).verdict, check(graph, LAX).judged) == ("ok", 0.5)
    assert check(graph, STRICT).signature == "wrong-result in maximum: a lost NaN"


def test_the_command_calls_a_lost_nan_a_fault_unless_told_not_to():
    path = shared("reports/lost-nan.relay")
    [strict] = cli_json("check", path, "--known", "known-faults")
    assert (strict["verdict"], strict["known"]) == ("wrong-result", "lost-nan")
    assert "ok (50% judged)" in cli("check", path, "--no-strict-nan").stdout


def test_a_kept_nan_is_ok_if_strict():
    graph = relay_gym.parse("def @main(%x: Tensor[(3), float32]) { sqrt(-1f - abs(%x)) * %x }")
    assert check(graph, LAX).verdict == "inconclusive"
    assert check(graph, STRICT).verdict == "ok"


@pytest.mark.parametrize(
    ("body", "x", "required"),
    [
        ("sqrt(%x)", -1e-9, True),
        ("%x - %x", np.inf, True),
        ("%x / %x", 0, True),
        ("sqrt(exp(%x) - 1f)", -1e-9, False),  # In float32 it is the root of 0.
        ("sqrt(floor(exp(%x)) - 1f)", -1e-9, False),
        ("where(exp(%x) < 1f, sqrt(%x), %x)", -1e-9, False),
    ],
)
def test_a_nan_that_rounding_could_avoid_is_not_required(body, x, required):
    graph = relay_gym.parse(f"def @main(%x: float32) {{ {body} }}")
    expected = Expectation(graph, {"x": np.array(x, "float32")}, strict_nan=True)
    assert np.isnan(relay_gym.evaluate(graph, expected.arguments)).all()
    assert (expected.judge([np.zeros((), "float32")]).verdict == "wrong-result") == required


def test_verdicts_on_other_data_are_kept_apart():
    graph = relay_gym.parse(CHAIN)
    given = [None, {"x": WITH_NAN}, {"x": np.ones((2, 3))}, {"arr_0": WITH_NAN}]
    verdicts = [check(graph, STRICT, inputs=inputs).verdict for inputs in given]
    assert verdicts == ["ok", "wrong-result", "ok", "wrong-result"]


@pytest.mark.slow
def test_data_is_reduced_with_its_program(tmp_path):
    case = fuzz.reduce(relay_gym.parse(CHAIN), STRICT, inputs={"x": WITH_NAN})
    assert [node.op for node in case.graph.nodes] == ["maximum"]
    (tmp_path / "a.py").write_text(fuzz.standalone_script(case))
    ran = subprocess.run([sys.executable, tmp_path / "a.py"], capture_output=True, text=True)
    assert "wrong result" in ran.stderr


def test_the_commands_take_data_and_hand_it_on(tmp_path):
    (tmp_path / "a.relay").write_text(CHAIN)
    np.savez_compressed(tmp_path / "a.npz", x=WITH_NAN)
    options, out = ["--strict-nan", "--opt-level", "0", "--inputs"], tmp_path / "b.relay"
    [reduced] = cli_json("reduce", tmp_path / "a.relay", "--out", out, *options, tmp_path / "a.npz")
    [checked] = cli_json("check", out, *options, reduced["inputs"], status=1)
    assert (reduced["ops_after"], checked["signature"]) == (1, reduced["signature"])
    again = [
        "reduce",
        tmp_path / "a.relay",
        "--out",
        tmp_path / "a.npz",
        *options,
        tmp_path / "a.npz",
    ]
    assert "would replace" in cli(*again, status=2).stderr


def test_data_sets_unknown_sizes():
    graph = relay_gym.parse(CHAIN.replace("(2, 3)", "(?, 3)"))
    assert with_inputs(graph, {"x": np.ones((5, 3))}).outputs[0].shape == (5, 3)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"y": WITH_NAN}, "unknown input 'y'"),
        ({"x": WITH_NAN.T}, r"has the shape \(3, 2\)"),
        ({"x": np.array(["a"])}, "not float32"),
        ([WITH_NAN], "must be a dict"),
    ],
)
def test_data_that_does_not_fit_is_refused(inputs, cause):
    with pytest.raises(UsageError, match=cause):
        check(relay_gym.parse(CHAIN), inputs=inputs)


def test_any_name_is_stored_and_no_damage_gets_through(tmp_path):
    path = tmp_path / "a.npz"
    write_inputs(path, {"file": WITH_NAN, "a/b:0": np.arange(3)})
    assert list(read_inputs(path)) == list(np.load(path)) == ["file", "a/b:0"]
    whole = path.read_bytes()
    np.savez(path, x=np.array([{}]))
    for content in (path.read_bytes(), b"", whole[:-30], whole.replace(b"<f8", b"<f9")):
        path.write_bytes(content)
        with pytest.raises(FormatError, match="is not a whole"):
            read_inputs(path)
