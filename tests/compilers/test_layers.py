"""Layers, gathers, block moves and qnn: the reference, the text and both lowerings."""

import itertools

import numpy as np
import pytest
from packing import side_by_side
from real_relay import require_relay
from torch_layers import LAYERS

import relay_gym
from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.relay.backend import NOT_IN_RELAY
from relay_gym.compilers.backends.running import compiler_text, execute
from relay_gym.compilers.oracle import Expectation
from relay_gym.graph.decompositions import decomposed
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import FLOATS
from relay_gym.graph.reference import bind, evaluate_exactly, random_inputs
from torch_reference import torch_evaluate

NAMES = [*LAYERS, "image.resize3d", "qnn.conv2d", "qnn.dense"]
DTYPES = ["float32", "int8", "uint8", "int32", "int64"]


def samples(name, count):
    run = generate(opset=[name], max_ops=1, bounds={"dim": 6, "dtypes": DTYPES})
    return [sample.graph for sample in itertools.islice(run, count)]


def wide_arguments(graph):
    """Bytes over their whole range, so that they saturate and have both signs."""
    rng, arguments = np.random.default_rng(0), bind(graph, random_inputs(graph))
    for name, data in arguments.items():
        if data.dtype.name in ("int8", "uint8"):
            arguments[name] = rng.integers(0, 256, data.shape).astype(data.dtype)
    return arguments


def meets_a_known_fault_of_relax(graph):
    [node] = graph.nodes
    if node.op == "nn.depth_to_space":
        return (node.attrs["layout"], node.attrs["mode"]) == ("NCHW", "CRD")
    return node.op == "nn.rms_norm" and node.inputs[0].shape == node.inputs[1].shape


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_agrees_with_pytorch_and_the_text_reads_back(name):
    for graph in samples(name, 30):
        arguments = wide_arguments(graph)
        [ours], [theirs] = evaluate_exactly(graph, arguments), torch_evaluate(graph, arguments)
        assert ours.shape == theirs.shape == graph.outputs[0].shape
        slack = 1e-6 * (graph.outputs[0].dtype in FLOATS)
        np.testing.assert_allclose(ours, theirs, slack, slack, err_msg=str(graph.nodes))
        assert relay_gym.parse(relay_gym.to_relay(graph)).content_hash == graph.content_hash


@pytest.mark.parametrize("name", NAMES)
def test_a_lowering_agrees_with_the_reference(name, backend):
    graphs = samples(name, 4)
    if backend == "relax":
        graphs = itertools.filterfalse(meets_a_known_fault_of_relax, graphs)
    graph = side_by_side(graphs)
    expected = Expectation(graph, wide_arguments(graph))
    outputs = execute(graph, expected.arguments, Pipeline(backend, opt_level=0)).unwrap()
    assert list(expected.wrong_outputs(outputs)) == []
    allowed = expected.bounds().allowed
    assert np.mean([np.isfinite(allowed[value.id]).mean() for value in graph.outputs]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_we_read_what_relay_prints(name):
    require_relay()
    graph = side_by_side(samples(name, 10))
    ours, theirs = decomposed(graph, NOT_IN_RELAY), relay_gym.parse(compiler_text(graph, "relay"))
    assert [(n.op, n.attrs) for n in theirs.nodes if n.op == name] == [
        (n.op, n.attrs) for n in ours.nodes if n.op == name
    ]
    inputs = random_inputs(graph)
    for got, wanted in zip(*(relay_gym.evaluate(g, inputs) for g in (theirs, graph)), strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)


def test_what_is_never_generated_is_lowered_too(backend):
    graph = relay_gym.parse("""def @main(
      %x: Tensor[(2, 3, 4), float32], %w: Tensor[(3, 4), float32], %s: Tensor[(3), float32],
      %q: Tensor[(2, 3), int8], %i: Tensor[(2, 3), int32], %z: Tensor[(3), int32]
    ) { (
      qnn.quantize(%x, %s, %z, axis=1, out_dtype="int32"),
      qnn.quantize(%x, 0.01f, 3, out_dtype="uint16"),
      qnn.dequantize(%q, %s, %z, out_dtype="float16"),
      qnn.requantize(%q, 0.013f, 3, 0.0011f, 1, out_dtype="int32"),
      qnn.add(%i, %i, 0.013f, 3, 0.001f, 1, 0.0071f, 2),
      nn.rms_norm(%x, %w, axes=[2, 1]),
      nn.l2_normalize(%x, eps=0.1f),
      nn.softplus(%x, beta=-2f, threshold=1f),
      einsum((%i, %i), equation="ij,kj"),
      one_hot(%q, sum(%x), sum(%w), depth=3, axis=1, dtype="float32"),
      gather(sum(%x, axis=[1]), %q, axis=1),
      layout_transform(%x, src_layout="NCW", dst_layout="CNW2n2w"),
    ) }""")
    assert relay_gym.check(graph, Pipeline(backend, opt_level=0)).verdict == "ok"


def test_a_nan_may_pass_a_causal_mask_as_it_does_in_pytorch():
    graph = relay_gym.parse("""def @main(%x: Tensor[(1, 2, 2, 1), float32]) {
      nn.attention(%x, log(%x), %x, causal_mask="TopLeft")
    }""")
    arguments = bind(graph, {"x": np.reshape([2.0, 2.0, -1.0, 3.0], (1, 2, 2, 1))})
    [theirs], expected = torch_evaluate(graph, arguments), Expectation(graph, arguments)
    assert np.isnan(theirs[0, 0, 0, 0])
    assert not expected.judge([theirs.astype("float32")]).verdict.is_fault
    theirs[0, 0, 1, 0] += 1
    assert expected.judge([theirs.astype("float32")]).verdict == "wrong-result"
