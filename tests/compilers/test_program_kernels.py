"""The kernels of Optimize-v2 are right for every operator, whatever is fused and however tiled."""

import itertools

import numpy as np
import pytest
from kernel_plans import graph_of, start

import relay_gym
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.kernels.stages import Product
from relay_gym.compilers.tuning.measurer import find_machine
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.primitives import in_primitives, is_primitive
from relay_gym.compilers.tuning.tiled.profiles import Form
from relay_gym.graph.operators.sets import OPSETS

LEFT_TO_TVM = {"sort", "argsort", "topk", "searchsorted"}
OPERATORS = sorted(set(OPSETS["all-v1"]) - LEFT_TO_TVM)


def norm(b, op, x, **attrs):
    return b.call(op, x, b.w(x.shape[1]), b.w(x.shape[1]), **attrs)


PROGRAMS = {
    "transposition": lambda b: b.call("transpose", b.call("abs", b.x(3, 37, 21)), axes=(0, 2, 1)),
    "transposed sum": lambda b: b.call(
        "sum", b.call("add", b.call("transpose", b.x(27, 150)), b.x(150, 27)), axis=[0]
    ),
    "long sum": lambda b: b.call("mean", b.call("abs", b.x(2, 150000))),
    "group norm": lambda b: norm(b, "nn.group_norm", b.image(2, 24, 13, 11), num_groups=6),
    "instance norm": lambda b: norm(b, "nn.instance_norm", b.image(2, 20, 3, 9, 7)),
    "softmax of channels": lambda b: b.call("nn.softmax", b.image(2, 21, 5, 7), axis=1),
    "scan across": lambda b: b.call("cumsum", b.call("tanh", b.x(3, 8200)), axis=1),
    "scan down": lambda b: b.call("cumsum", b.x(3, 17, 21), axis=1, exclusive=True),
    "argmax": lambda b: b.call("argmax", b.x(5, 43, 19), axis=[1]),
    "padded pool": lambda b: b.call(
        "nn.max_pool2d", b.call("abs", b.x(2, 3, 21, 37)), pool_size=3, strides=2, padding=1
    ),
    "pool of one pixel": lambda b: b.call(
        "nn.max_pool2d", b.x(2, 4, 4, 4), pool_size=1, strides=(2, 1)
    ),
    "depthwise of one pixel": lambda b: b.call(
        "nn.conv2d", b.x(2, 4, 4, 4), b.w(4, 1, 1, 1), groups=4, strides=(2, 1)
    ),
    "padded pool of padded planes": lambda b: b.call(
        "nn.max_pool1d",
        b.call("nn.pad", b.x(1, 3, 1), b.constant(0.0), pad_width=[(0, 2), (1, 1), (1, 2)]),
        pool_size=[3],
        padding=[1, 0],
    ),
    "padded pool of interleaved planes": lambda b: b.call(
        "nn.max_pool2d",
        b.call("nn.avg_pool2d", b.x(1, 4, 4, 3), pool_size=1, strides=(1, 2)),
        pool_size=(2, 1),
        padding=(1, 0, 0, 0),
        dilation=2,
        strides=(2, 3),
        layout="NHWC",
    ),
    "padded pool of joined planes": lambda b: b.call(
        "nn.max_pool1d",
        b.call("concatenate", b.x(1, 2, 8), b.x(1, 2, 8), axis=1),
        pool_size=[3],
        padding=[1, 1],
    ),
    "pool of an image": lambda b: b.call(
        "nn.avg_pool3d", b.image(2, 12, 5, 6, 9), pool_size=3, padding=1, ceil_mode=True, strides=2
    ),
    "depthwise": lambda b: b.call(
        "nn.conv2d", b.x(2, 5, 9, 35), b.w(10, 1, 3, 5), groups=5, strides=(1, 3), padding=2
    ),
    "3-D convolution": lambda b: b.call(
        "nn.conv3d", b.x(2, 16, 5, 7, 9), b.w(20, 16, 2, 3, 3), strides=(2, 1, 1), padding=1
    ),
    "short lines": lambda b: b.call("nn.conv2d", b.x(3, 2, 9, 21), b.w(6, 2, 3, 3)),
    "two inputs": lambda b: b.call("nn.dense", b.x(30, 45), b.x(27, 45)),
    "wide pool": lambda b: b.call("nn.avg_pool2d", b.x(2, 3, 22, 50), pool_size=7, strides=7),
    "one line": lambda b: b.call("nn.conv2d", b.x(1, 16, 1, 12), b.w(8, 16, 3, 3), padding=1),
    "transposed convolution": lambda b: b.call(
        "nn.relu",
        b.call(
            "nn.conv2d_transpose", b.x(2, 6, 7, 9), b.w(6, 8, 3, 8), strides=(2, 4), padding=(1, 2)
        ),
    ),
    "phases without taps": lambda b: b.call(
        "nn.conv1d_transpose", b.x(2, 6, 19), b.w(6, 9, 2), strides=[3], groups=2
    ),
    "resize": lambda b: b.call("image.resize2d", b.image(1, 9, 7, 10), size=(12, 23)),
    "lookups": lambda b: b.call(
        "take", b.call("exp", b.x(9, 20)), b.x(4, 5, dtype="int64"), axis=0
    ),
    "einsum": lambda b: b.call(
        "einsum", b.x(2, 9, 8), b.w(5, 8, 7), b.x(2, 10, 7), equation="bni,oij,bmj->bonm"
    ),
    "diagonal": lambda b: b.call("einsum", b.x(9, 4, 9, 9), b.x(4, 4), equation="ibii,bb->bi"),
    "scatter of rows": lambda b: b.scatter(
        b.call("exp", b.x(5, 48)), b.call("broadcast_to", b.places(5, 30, 1), shape=(30, 48)), "add"
    ),
    "scatter in a corner": lambda b: b.call(
        "concatenate",
        b.scatter(b.image(3, 4, 7, 10), b.places(4, 2, 9, 5, 6), "mul", 1),
        b.x(3, 1, 7, 10),
        axis=1,
    ),
    "causal attention": lambda b: b.attention(b.causal, 43),
    "gated layer": lambda b: b.gated(b.x(2, 30, 16)),
    "int8 matrices": lambda b: b.call(
        "nn.dense",
        b.real(b.x(13, 96, dtype="uint8"), zero=3),
        b.real(b.bytes(50, 96), np.linspace(0.01, 0.02, 50), axis=0),
    ),
    "int8 convolution": lambda b: b.call(
        "nn.conv2d",
        b.real(b.x(2, 6, 9, 9, dtype="int8"), zero=-5),
        b.real(b.bytes(12, 6, 3, 3)),
        strides=2,
        padding=1,
    ),
    "int8 convolution of four channels at a time": lambda b: b.call(
        "nn.conv2d",
        b.real(b.x(2, 8, 9, 9, dtype="int8"), zero=-5),
        b.real(b.bytes(12, 8, 3, 3)),
        strides=2,
        padding=1,
    ),
    "scan after a product": lambda b: b.call(
        "cumsum", b.call("nn.dense", b.x(64, 32), b.w(21, 32)), axis=1
    ),
    "scan before a product": lambda b: b.call(
        "nn.dense", b.call("cumsum", b.x(64, 21), axis=1), b.w(32, 21)
    ),
    "many rows of int8": lambda b: b.call(
        "matmul", b.real(b.x(3, 30, 130, dtype="int8")), b.real(b.bytes(130, 70))
    ),
    "many rows of float16": lambda b: b.call(
        "nn.dense", b.x(99, 128, dtype="float16"), b.constant(b.w(70, 128).data, "float16")
    ),
    "float16 matrices": lambda b: b.call(
        "nn.dense", b.x(7, 128, dtype="float16"), b.constant(b.w(40, 128).data, "float16")
    ),
}


def at_random(graph, seed):
    rng = np.random.default_rng(seed)

    def guide(state):
        keeps = {"graph": 0.2, "edge": 0.2, "channels": 1, "kernels": 0}[state.phase]
        return rng.random(len(state.options)) * [keeps, *[1] * (len(state.options) - 1)]

    return start(graph, 1 + seed % 2).follow(guide)


def the_kernel(name, **options):
    (job,) = start(graph_of(PROGRAMS[name]), **options).follow(State.heuristic).kernels
    return job


def test_the_primitives_of_each_operator_compute_what_it_does():
    machine = find_machine("native", 1)
    for name in (name for name in OPERATORS if "qnn" not in name):  # Those round in float32.
        dtypes = ["float64", "int32", "bool"]
        generated = relay_gym.generate(opset=[name], max_ops=2, bounds={"dtypes": dtypes})
        for graph in (each.graph for each in itertools.islice(generated, 3)):
            simple, inputs = in_primitives(graph, machine), relay_gym.random_inputs(graph)
            assert all(map(is_primitive, simple.nodes)), name
            results = (relay_gym.evaluate(each, inputs) for each in (simple, graph))
            for got, wanted in zip(*results, strict=True):
                np.testing.assert_allclose(got, wanted, 1e-6, 1e-6, err_msg=name, strict=True)


@pytest.mark.parametrize(
    "seed", [None, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3))]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_right_by_the_rules_and_at_random(name, seed):
    graph = graph_of(PROGRAMS[name])
    state = start(graph).follow(State.heuristic) if seed is None else at_random(graph, seed)
    result = state.measurer.check(state.plan)
    assert result.verdict == "ok", (result.message, state.describe())
    assert not state.space.partition(state.plan).rest


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_generated_graphs_stay_right(seed):
    graph = next(relay_gym.generate(opset=OPERATORS, max_ops=8, seed=seed)).graph
    state = at_random(graph, seed)
    result = state.measurer.check(state.plan)
    assert result.passed, (result.message, state.describe())
    assert result.verdict == "ok" or state.measurer.check(Plan()).verdict != "ok"


def test_filters_that_are_read_backwards_have_a_profile_of_counts():
    attrs = {"kernel_layout": "HWOI", "strides": (2, 2)}
    graph = graph_of(
        lambda b: b.call("nn.conv2d_transpose", b.x(1, 1, 5, 5), b.x(4, 4, 20, 1), **attrs)
    )
    state = start(graph).follow(State.heuristic)
    assert all(min(job.profile) >= 0 for job in state.kernels)
    assert state.measurer.check(state.plan).verdict == "ok"


def test_a_gated_layer_is_one_kernel():
    assert [type(stage) for stage in the_kernel("gated layer").kernel.stages] == [Product] * 3


def test_attention_skips_what_is_masked_unless_it_must_be_exact():
    assert the_kernel("causal attention").profile.form == Form.MASKED_ATTENTION
    assert the_kernel("causal attention", exact=True).profile.form == Form.ATTENTION


@pytest.mark.parametrize(("name", "with_vnni"), [("int8 matrices", 4), ("int8 convolution", 2)])
def test_bytes_are_multiplied_several_at_a_time_and_summed_in_32_bits(name, with_vnni):
    state = start(graph_of(PROGRAMS[name])).follow(State.heuristic)
    (product,) = (s for job in state.kernels for s in job.kernel.stages if isinstance(s, Product))
    assert product.dtype == "int32"
    assert product.word == (with_vnni if state.space.machine.has_vnni else 2)


@pytest.mark.parametrize("has_vnni", [False, True])
@pytest.mark.parametrize("zero", [0, 7, -100, 300, 40000, None])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16"])
def test_narrowing_a_product_of_integers_changes_no_sum(dtype, zero, has_vnni):
    def centred(b, *shape):
        x = b.call("cast", b.x(*shape, dtype=dtype.replace("uint16", "int8")), dtype=dtype)
        given = b.call("cast", b.x(dtype="uint8"), dtype="int32")
        x = b.call("cast", x, dtype="int32")
        return b.call("subtract", x, given if zero is None else b.constant(zero, "int32"))

    def wide(b, *shape):
        return b.call("cast", b.bytes(*shape), dtype="int32")

    machine = find_machine("native", 1)._replace(has_vnni=has_vnni)
    for graph in (
        graph_of(lambda b: b.call("matmul", centred(b, 2, 5, 8), wide(b, 8, 6))),
        graph_of(lambda b: b.call("nn.conv2d", centred(b, 1, 4, 5, 5), wide(b, 6, 4, 3, 3))),
        graph_of(
            lambda b: b.call("nn.conv2d", centred(b, 1, 4, 5, 5), wide(b, 6, 4, 3, 3), padding=1)
        ),
    ):
        rng = np.random.default_rng(0)
        inputs = {x.name: rng.integers(0, 256, x.shape).astype(x.dtype) for x in graph.inputs}
        got, wanted = (
            relay_gym.evaluate(g, inputs) for g in (in_primitives(graph, machine), graph)
        )
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "int8" in name])
def test_a_product_of_bytes_runs_before_it_has_a_tiling(name):
    state = start(graph_of(PROGRAMS[name]))
    while state.phase != "kernels":
        state = state.choose(state.first_choice(State.heuristic))
    assert state.measurer.check(state.plan).verdict == "ok"
