"""Real Relay: what it reads of our text, what we read of its text, and what it computes."""

import itertools
import subprocess

import numpy as np
import pytest
from real_relay import require_relay

import relay_gym
from relay_gym.benchmarks import get_benchmark
from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.backends.relay.toolchain import relay_interpreter
from relay_gym.compilers.backends.running import compiler_text, infer_types, rewriting_passes
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.generators import generate
from relay_gym.graph.ir import DTYPES, FLOATS
from relay_gym.graph.operators import OPERATORS, OPSETS, Operator, Real
from relay_gym.graph.reference import random_inputs

require_relay()


def program(body, **shapes):
    arguments = ", ".join(f"%{name}: Tensor[{shape}, float32]" for name, shape in shapes.items())
    return relay_gym.parse(f"def @main({arguments}) {{ {body} }}")


def assert_runs(graph, tolerance=1e-4, **options):
    inputs = random_inputs(graph)
    outputs = relay_gym.run(graph, inputs, "relay", opt_level=0, **options)
    for output, expected in zip(outputs, relay_gym.evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(output, expected, tolerance, tolerance, strict=True)


def awkward_graph():
    """Names that Relay cannot read, and the scalars at the edges of every dtype."""
    builder = GraphBuilder()
    names = ["input.1", "input_1", "0", "let", "a b", "é", "*/", "x::y", "def @main", "a\nb"]
    outputs = [builder.input(name, (2,)) for name in names]
    for dtype in DTYPES:
        if dtype in FLOATS:
            info = np.finfo(dtype)
            numbers = [-0.0, 1 / 3, info.min, info.smallest_subnormal, -np.inf, np.nan]
        else:
            numbers = [0, 1] if dtype == "bool" else [1, np.iinfo(dtype).min, np.iinfo(dtype).max]
        outputs += [builder.constant(np.array(data, dtype)) for data in (*numbers, numbers)]
    outputs.append(builder.call("clip", outputs[0], a_min=-np.inf, a_max=1e300))
    return builder.build(outputs)


@pytest.mark.slow
def test_relays_parser_of_modules_reads_what_we_print():
    graphs = [awkward_graph(), *(sample.graph for sample in itertools.islice(generate(), 30))]
    script = (
        "import sys; from tvm import relay\n"
        "for text in sys.stdin.read().split('\\0'): print(len(relay.parse(text)['main'].params))"
    )
    texts = "\0".join(map(relay_gym.to_relay, graphs))
    command = [relay_interpreter(), "-c", script]
    result = subprocess.run(command, input=texts, capture_output=True, text=True)
    counts = [str(len(graph.inputs + graph.parameters)) for graph in graphs]
    assert result.stdout.split() == counts, result.stderr


def test_awkward_names_and_constants_arrive_exactly():
    whole = awkward_graph()
    assert relay_gym.parse(relay_gym.to_relay(whole)).content_hash == whole.content_hash
    graph = GraphBuilder(whole).build(whole.outputs[:-1])
    inputs = random_inputs(graph)
    outputs = relay_gym.run(graph, inputs, "relay", opt_level=0)
    for output, expected in zip(outputs, relay_gym.evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)


def operations(graph):
    return sorted(f"{node.op} {node.outputs[0].type} {node.attrs}" for node in graph.nodes)


@pytest.mark.parametrize("passes", [(), ("FuseOps",), ("FuseOps", "ToANormalForm")])
def test_we_read_what_relay_prints(passes):
    # Before fusion, Relay spells these out with `variance`, which is not one of our operators.
    left_out = {"nn.layer_norm", "nn.group_norm", "nn.instance_norm"} if passes else set()
    opset = [name for name in OPSETS["all"] if name not in left_out]
    for sample in itertools.islice(generate(opset=opset, seed=len(passes)), 12):
        graph = relay_gym.parse(compiler_text(sample.graph, "relay", passes))
        assert [v.type for v in graph.outputs] == [v.type for v in sample.graph.outputs]
        if not passes:
            assert operations(graph) == operations(sample.graph)


def test_attributes_that_relay_prints_as_metadata_are_read():
    body = 'scatter_elements(%x, cast(%x, dtype="int32"), %x, axis=1, reduction="add")'
    graph = program(body, x=(2, 2))
    assert relay_gym.parse(compiler_text(graph, "relay")) == graph


def test_an_ill_typed_graph_is_invalid_with_the_cause():
    builder = GraphBuilder()
    x, y = builder.input("x", (2,)), builder.input("y", (3,))
    builder.append("add", [x, y], {}, [x.type])
    outcome = infer_types(builder.build(), "relay")
    assert outcome.verdict == "invalid"
    assert "Incompatible broadcast" in outcome.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("nn.dense(%x, %w)", (2, 3, 4), (5, 4)),
        ("nn.dense(%x, %w)", (4,), (5, 4)),
        ("nn.dropout(%x)", (2, 3), ()),
        ("nn.batch_norm(%x, %w, %w, %w, abs(%w))", (2, 3), (3,)),
        ('nn.avg_pool2d(%x, pool_size=[2, 2], layout="HWC")', (4, 4, 2), ()),
        (
            "nn.conv2d_transpose(%x, %w, dilation=[2, 1], strides=[1, 2])",
            (1, 2, 3, 3),
            (2, 3, 2, 2),
        ),
        ("nn.conv3d_transpose(%x, %w, groups=2)", (1, 4, 2, 2, 2), (4, 3, 2, 1, 2)),
        ('nn.conv1d_transpose(%x, %w, data_layout="NWC")', (1, 5, 2), (2, 3, 2)),
        (
            'nn.conv3d(%x, %w, groups=2, data_layout="NDHWC", kernel_layout="DHWIO")',
            *((1, 3, 3, 3, 4), (2, 2, 2, 2, 4)),
        ),
        ('image.resize2d(%x, size=[3, 5], method="linear")', (1, 2, 4, 4), ()),
        ("(%w, %x, %w, 1f)", (2,), ()),
        ("()", (2,), ()),
    ],
)
def test_what_relay_cannot_build_as_it_stands_still_runs(body, x, w):
    assert_runs(program(body, x=x, w=w))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm-cell", "gat"])
def test_traced_models_run(name):
    assert_runs(get_benchmark(f"benchmark://models-v0/{name}").graph, 1e-3)


def rewritable():
    """A graph in which every rewarded pass finds work."""
    builder = GraphBuilder()
    call, constant = builder.call, lambda *shape: builder.constant(np.full(shape, 0.5, "float32"))
    x, rows = builder.input("x", (1, 2, 4, 4)), builder.input("rows", (1, 3, 2))
    padded = call("nn.pad", x, builder.constant(0.0), pad_width=[(0, 0)] * 2 + [(1, 1)] * 2)
    for data in (padded, x, x, x, call("multiply", x, constant(2, 1, 1))):
        call("multiply", call("nn.conv2d", data, constant(2, 2, 1, 1)), constant(2, 1, 1))
    flat = call("reshape", call("reshape", rows, newshape=[6]), newshape=[3, 2])
    narrow = call("cast", call("cast", flat, dtype="float16"), dtype="float32")
    for _ in range(3):
        call("nn.dense", flat, constant(2, 2))
        call("nn.batch_matmul", rows, constant(1, 2, 2), transpose_b=True)
        call("add", narrow, call("exp", flat))
    call("nn.batch_norm", x, *[constant(2)] * 4)
    call("divide", call("nn.bias_add", x, constant(2)), builder.constant(2.0))
    return builder.build()


def test_every_rewarded_pass_can_be_earned_and_none_for_nothing():
    rewarded = list(get_backend("relay").rewarded_passes)
    assert rewriting_passes(rewritable(), "relay").unwrap() == rewarded
    assert rewriting_passes(program("nn.relu(%x)", x=(2,)), "relay").unwrap() == []


@pytest.mark.slow
def test_every_pass_leaves_a_program_that_runs():
    graph = program(
        "nn.layer_norm(exp(nn.conv2d(%x, %w)), %b, %b)", x=(1, 2, 3, 3), w=(2, 2, 2, 2), b=(2,)
    )
    passes, rewarded = get_backend("relay").passes, get_backend("relay").rewarded_passes
    for names in (rewarded, *([name] for name in passes if name not in rewarded)):
        assert_runs(graph, 1e-3, passes=names)


def test_a_users_operator_runs_if_relay_has_its_name(monkeypatch):
    def add(name, reference, **attrs):
        monkeypatch.setitem(OPERATORS, name, Operator(name, reference, attrs=attrs))

    add("sinh", np.sinh)
    add("softplus", lambda x, beta: np.logaddexp(0, beta * x) / beta, beta=Real(1.0))
    assert_runs(program("sinh(%x)", x=(3,)))
    outcome = infer_types(program("softplus(%x)", x=(3,)), "relay")
    assert (outcome.verdict, outcome.message) == ("unsupported", "Relay has no operator softplus")
