"""Programs with unknown sizes, compiled once and run at two."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from real_relay import require_relay

import relay_gym
from relay_gym import Pipeline, check, fuzz
from relay_gym.compilers.backends.running import compiler_text
from relay_gym.graph.sizes import both_sizes, static
from support import cli_json

FAST = Pipeline(opt_level=0)


def program(body, shape="?, 4", **dims):
    return relay_gym.parse(f"def @main(%x: Tensor[({shape}), float32]) {{ {body} }}", dims)


def test_tvm_sees_the_symbol_and_takes_any_size(backend):
    graph = program("reshape(nn.relu(%x), newshape=[-1])")
    assert {"relax": "n0", "relay": "(?, 4)"}[backend] in compiler_text(graph, backend)
    assert check(graph, Pipeline(backend, opt_level=0)).verdict == "ok"
    x = np.arange(-8, 20).reshape(7, 4)
    for run in (relay_gym.evaluate, lambda *given: relay_gym.run(*given, backend, opt_level=0)):
        np.testing.assert_array_equal(run(graph, {"x": x})[0], x.clip(0).ravel())


def test_shapes_and_slices_stay_symbolic():
    graph = program("""(
        reshape(%x, newshape=[0, -4, 2, -1]), reshape(%x, newshape=[-3]),
        nn.batch_flatten(transpose(expand_dims(%x, axis=0))),
        strided_slice(%x, begin=[1, 0], end=[100, 3]),
        variance(%x, mean(%x, axis=[1], keepdims=True), axis=[1]))""")
    assert check(graph, FAST).verdict == "ok"


def test_a_lowering_that_bakes_a_size_in_is_unsupported():
    graph = program("variance(%x, mean(%x, axis=[0], keepdims=True), axis=[0])")
    report = check(graph, FAST)
    assert (report.verdict, "variance would bake" in report.message) == ("unsupported", True)
    assert check(static(graph), FAST).verdict == "ok"


@pytest.mark.slow
def test_a_spelling_for_relay_that_bakes_a_size_in_is_unsupported():
    require_relay()
    report = check(program("nn.dense(%x, sum(%x, axis=[0]))", "?, 3, 4"), Pipeline("relay"))
    assert (report.verdict, "bake" in report.message) == ("unsupported", True)


@pytest.mark.slow
def test_a_fault_at_the_second_size_is_found_reduced_and_reproduced(tmp_path):
    """TVM's scatter_elements is wrong where the indices are narrower than the data."""
    builder = relay_gym.GraphBuilder()
    x = builder.call("tanh", builder.input("x", (2, 2, 2), symbols=("", "", "w'\n")))
    indices = builder.constant(np.indices((2, 2, 2))[0])
    updates = builder.constant(np.arange(8.0).reshape(2, 2, 2), "float32")
    builder.call("exp", builder.call("scatter_elements", x, indices, updates))
    graph = builder.build()
    assert check(static(graph), FAST).verdict == "ok"
    case = fuzz.reduce(graph, FAST)
    assert case.report.blamed == "scatter_elements"
    assert (len(case.graph.nodes), len(case.graph.dims)) == (1, 1)
    (tmp_path / "a.py").write_text(fuzz.standalone_script(case))
    ran = subprocess.run([sys.executable, tmp_path / "a.py"], capture_output=True, text=True)
    assert "wrong result" in ran.stderr


def test_the_command_binds_a_size(tmp_path):
    text = "def @main(%x: Tensor[(?), float32], %y: Tensor[(5), float32]) { add(%x, %y) }"
    (tmp_path / "a.relay").write_text(text)
    assert "--dim" in cli_json("check", tmp_path, status=1)[0]["message"]
    assert cli_json("check", tmp_path, "--dim", "?=5")[0]["verdict"] == "ok"


def test_the_generator_marks_only_sizes_that_can_change():
    options = {"opset": "all-v1", "max_ops": 4}
    pairs = zip(
        relay_gym.generate(**options), relay_gym.generate(**options, symbols=2), strict=False
    )
    graphs = [(plain.graph, marked.graph) for plain, marked in itertools.islice(pairs, 40)]
    assert sum(bool(marked.dims) for _, marked in graphs) > 20
    for plain, marked in graphs:
        assert static(marked) == plain
        assert both_sizes(marked)[0] == relay_gym.parse(relay_gym.to_relay(marked)) == marked
