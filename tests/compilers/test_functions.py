"""Sorts, scans, integer and inverse functions and made tensors: reference, text and lowerings."""

import itertools

import numpy as np
import pytest
from packing import side_by_side
from real_relay import require_relay
from torch_functions import FUNCTIONS

import relay_gym
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.relay.backend import NOT_IN_RELAY
from relay_gym.compilers.backends.running import compiler_text, execute
from relay_gym.compilers.oracle import Expectation
from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.decompositions import decomposed
from relay_gym.graph.generators import generate
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.reference import bind, evaluate_exactly, random_inputs
from relay_gym.graph.text.scanner import UnsupportedConstruct
from torch_reference import torch_evaluate

BOUNDS = {"dim": 5, "rank": 3, "dtypes": ["float32", "float64", "int8", "uint8", "int32", "bool"]}
NAMES = list(FUNCTIONS)
GROUPS = [NAMES[start::6] for start in range(6)]


def samples(name, count):
    run = generate(opset=[OPERATORS[name]], max_ops=1, bounds=BOUNDS)
    return [sample.graph for sample in itertools.islice(run, count)]


def signed_arguments(graph):
    """Signed integers from -2 to 1, which tie often."""
    arguments = bind(graph, random_inputs(graph))
    return {name: np.asarray(x - 2) if x.dtype.kind == "i" else x for name, x in arguments.items()}


def program(body, x="(6), float32"):
    return relay_gym.parse(f"def @main(%x: Tensor[{x}]) {{ {body} }}")


def assert_compiles_to_the_reference(graph, arguments, backend):
    expected = Expectation(graph, arguments)
    outputs = execute(graph, arguments, Pipeline(backend, opt_level=0)).unwrap()
    wrong = [
        (graph.producers[graph.outputs[i].id], why) for i, why in expected.wrong_outputs(outputs)
    ]
    assert wrong == []
    allowed = expected.bounds().allowed
    assert np.mean([np.isfinite(allowed[value.id]).mean() for value in graph.outputs]) > 0.8


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_agrees_with_pytorch_and_the_text_reads_back(name):
    for graph in samples(name, 30):
        arguments = signed_arguments(graph)
        results = evaluate_exactly(graph, arguments), torch_evaluate(graph, arguments)
        for value, ours, theirs in zip(graph.outputs, *results, strict=True):
            assert ours.shape == theirs.shape == value.shape
            np.testing.assert_allclose(ours, theirs, 1e-6, 1e-6, err_msg=str(graph.nodes))
        assert relay_gym.parse(relay_gym.to_relay(graph)).content_hash == graph.content_hash


def meets_too_new_an_llvm(graph):
    return graph.nodes[0].op.startswith("floor_") and graph.nodes[0].dtype.startswith("int")


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_the_lowerings_agree_with_the_reference(names, backend):
    graphs = [graph for name in names for graph in samples(name, 3)]
    graph = side_by_side(g for g in graphs if backend == "relax" or not meets_too_new_an_llvm(g))
    assert_compiles_to_the_reference(graph, signed_arguments(graph), backend)


def test_what_generated_graphs_do_not_reach_is_lowered(backend):
    graph = program(
        """(argmax(%x, axis=[0, 2], select_last_index=True), argmin(%x, axis=[1], exclude=True),
        cumsum(%x, axis=1, dtype="int64"), topk(%x, k=0, ret_type="indices"),
        trilu(%x, min(%x), upper=False), full_like(%x, 2.5f), floor_mod(sum(%x), -7))""",
        "(3, 4, 2), int32",
    )
    assert_compiles_to_the_reference(graph, signed_arguments(graph), backend)


def test_atan2_is_right_on_the_axes_and_at_infinity(backend):
    graph = program("atan2(reshape(%x, newshape=[-1, 1]), %x)", "(5), float32")
    x = np.float32([-np.inf, -1, 0, 2, np.inf])
    [angles] = relay_gym.run(graph, {"x": x}, backend)
    np.testing.assert_allclose(angles, np.arctan2(x[:, None], x), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0])
def test_we_read_what_relay_prints(names):
    require_relay()
    graph = side_by_side(graph for name in names for graph in samples(name, 5))
    theirs = relay_gym.parse(compiler_text(graph, "relay"))
    assert sorted(n.op for n in theirs.nodes) == sorted(
        n.op for n in decomposed(graph, NOT_IN_RELAY).nodes
    )
    inputs = random_inputs(graph)
    for got, wanted in zip(*(relay_gym.evaluate(g, inputs) for g in (theirs, graph)), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)


PLACES = {
    "argmax({})": "argmax",
    "argmin({})": "argmin",
    "argsort({})": "argsort",
    "argsort({}, is_ascend=False)": "descending",
    'topk({}, k=3, ret_type="indices")': "topk",
}


@pytest.mark.parametrize("operand", ["%x", "nn.relu(%x)", "subtract(add(%x, 1f), %x)", "tanh(%x)"])
def test_ties_raise_no_alarm(operand, backend):
    """Some are exact, and some are made or broken by rounding."""
    graph = program(f"({', '.join(call.format(operand) for call in PLACES)})", "(40), float32")
    arguments = {"x": np.float32([-0.3, 11, -12, 0.1, 13, 0, -0.0, 13, -12, 0.7] * 4)}
    outputs = execute(graph, arguments, Pipeline(backend)).unwrap()
    assert list(Expectation(graph, arguments).wrong_outputs(outputs)) == []


@pytest.mark.parametrize("call", PLACES, ids=PLACES.values())
def test_a_wrong_place_is_found_beside_a_tie(call):
    graph = program(call.format("exp(%x)"), "(6), float32")
    expected = Expectation(graph, {"x": np.float32([0.5, 3, 0.5, -2, 1, 2])})
    [right] = relay_gym.evaluate(graph, expected.arguments)
    assert expected.judge([right]).verdict == "ok"
    assert expected.judge([np.where(right % 2, right - 1, right)]).verdict == "wrong-result"


def test_arange_is_read_as_relay_prints_it_without_metadata():
    bounds = ", ".join(
        f"{n}=meta[relay.Constant][{i}]" for i, n in enumerate(["start", "stop", "step"])
    )
    graph = program(f'arange(1f, 1.35f, 0.1f, {bounds}, dtype="float32")')
    np.testing.assert_allclose(
        relay_gym.evaluate(graph, {"x": [0] * 6})[0], [1, 1.1, 1.2, 1.3], 1e-6
    )
    assert graph == program("arange(start=1f, stop=1.35f, step=0.1f)")
    with pytest.raises(UnsupportedConstruct, match="only if its stop is a constant"):
        program(f"arange(1f, sum(%x), 1f, {bounds})")
    with pytest.raises(TypeCheckError, match="takes 3 operands"):
        program(f"arange(1f, {bounds})")


def test_descending_integers_run_on_relay_and_are_miscounted_by_relax(backend):
    report = relay_gym.check(program('arange(5, 1, -1, dtype="int32")'), Pipeline(backend))
    assert report.verdict == {"relax": "compile-error", "relay": "ok"}[backend]


@pytest.mark.slow
def test_too_new_an_llvm_is_no_fault_of_relay():
    require_relay()
    graph = program("floor_mod(%x, 3i64)", "(2, 3), int64")
    assert relay_gym.check(graph, Pipeline("relay")).verdict in ("ok", "unsupported")
