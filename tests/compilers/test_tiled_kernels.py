"""Tiled kernels compute what their graphs mean, whatever the tiling, the layout and the CPU."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relay_gym
from relay_gym.benchmarks.suites.layers import Layers, graph_of
from relay_gym.compilers.backends import PlanRunner
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.kernels.views import Unviewable, View
from relay_gym.compilers.kernels.winograd import transforms
from relay_gym.compilers.oracle.arguments import choose_arguments
from relay_gym.compilers.oracle.comparison import Expectation
from relay_gym.compilers.tuning.measurer import Measurer, find_machine
from relay_gym.compilers.tuning.tiled.grouping import FUSIONS
from relay_gym.compilers.tuning.tiled.profiles import Form, profile_of
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, Cpu
from relay_gym.graph.builder import GraphBuilder

EVERYTHING = frozenset({"kernels", "rest", *FUSIONS})
CPUS = [Cpu(4, 16, 1), Cpu(8, 16, 2), Cpu(8, 16, 3), Cpu(16, 32, 4)]


def measurer_of(graph, threads=1):
    return Measurer(TiledSpace(graph, "relax", find_machine("native", threads), ()))


def check_at_random(graph, seed, uses=EVERYTHING):
    rng = np.random.default_rng(seed)
    cpu = CPUS[rng.integers(len(CPUS))]
    measurer, plan = measurer_of(graph, cpu.threads), Plan(uses=uses)
    partition = measurer.space.partition(plan)
    layouts = {
        partition.keys[id_]: int(rng.choice([0, *possible]))
        for id_, possible in partition.possible_layouts.items()
    }
    plan = plan._replace(layouts=tuple(layouts.items()))
    kernels = [call.kernel for call in measurer.space.calls(plan).values()]
    tilings = {kernel.key: TILINGS.at_random(profile_of(kernel, 0), cpu, rng) for kernel in kernels}
    plan = plan._replace(schedules=tuple(tilings.items()))
    return measurer.check(plan), plan


def forms(graph, uses=EVERYTHING):
    calls = measurer_of(graph).space.calls(Plan(uses=uses)).values()
    return [Form(profile_of(call.kernel, 0).form).name for call in calls]


def awkward_spec(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    def size():
        return pick(1, 3, 5, 8, 12, 16, 17, 24, 40)

    image = pick("NCHW", "NHWC"), pick(1, 2), pick(3, 5, 6, 9, 14), size()
    window, stride, ending = pick(1, 2, 3, 3, 5), pick(1, 1, 2), pick("", "relu6", "silu", "gelu")
    return pick(
        ("conv", image, size(), window, stride, pick(ending, "skip")),
        ("conv", (*image[:3], pick(5, 16, 192)), size(), 3, 1, pick(ending, "skip")),
        ("conv", (*image[:3], 12), pick(6, 24, 36), window, stride, ending, pick(2, 3, 6)),
        ("depthwise", image, window, stride, ending),
        ("expand", image, size(), window, stride, ending),
        ("stem", (*image[:2], 13, 3), size(), window, stride, pick(2, 3)),
        ("pool", image, pick("max", "avg"), window, stride),
        ("dense", size(), pick(7, 32, 384), size(), pick(ending, "norm", "softmax")),
        ("matmul", pick(1, 3), size(), pick(5, 192), size(), pick(True, False)),
        ("attention", pick(1, 3), size(), size()),
        ("rows", size(), size(), pick("norm", "softmax", "log_softmax", "gelu_tanh")),
    )


def network(rng):
    """Branches, a concatenation and a head, with windows that are no squares."""
    layers, pick = Layers(0), rng.choice
    b, x = layers.builder, layers.conv(("NCHW", 2, 11, 3), 16, 3, 1, "relu")
    weight = b.constant(rng.standard_normal((16, 16, 1, 3), np.float32) / 7)
    wide = b.call("nn.conv2d", x, weight, padding=(0, 3, 0, 1), dilation=(1, 2))
    pooled = b.call("nn.avg_pool2d", x, pool_size=(3, 2), padding=(1, 0, 1, 1))
    x = b.call("concatenate", b.call("multiply", wide, b.call("sigmoid", x)), pooled, axis=1)
    x = b.call(
        "nn.max_pool2d",
        x,
        pool_size=3,
        strides=2,
        ceil_mode=bool(pick(2)),
        dilation=int(pick([1, 2])),
    )
    weight = b.input("filters", (32, 1, 3, 3))
    x = b.call("nn.conv2d", b.call("tanh", x), weight, groups=32, padding=1)
    first, second = b.add("split", x, indices_or_sections=2, axis=1)
    x = b.call("nn.global_avg_pool2d", b.call("subtract", first, second))
    return b.build([b.call("nn.dense", b.call("nn.batch_flatten", x), b.input("head", (5, 16)))])


@pytest.mark.parametrize("seed", range(60))
def test_awkward_layers_under_random_tilings(seed):
    spec = awkward_spec(np.random.default_rng(seed))
    result, plan = check_at_random(graph_of(spec), seed)
    assert (result.verdict, result.message) == ("ok", ""), (spec, plan)
    assert plan.schedules


@pytest.mark.parametrize("seed", range(4))
def test_a_network_under_random_layouts_and_fusions(seed):
    rng = np.random.default_rng(seed)
    uses = frozenset(use for use in sorted(EVERYTHING) if rng.random() < 0.8) | {"kernels"}
    result, plan = check_at_random(network(rng), seed, uses)
    assert result.verdict == "ok", (result.message, plan)
    assert plan.layouts


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_generated_graphs_stay_right(seed):
    samples = relay_gym.generate(opset=("common", "all", "all-v1")[seed % 3], max_ops=8, seed=seed)
    graph = next(samples).graph
    result, plan = check_at_random(graph, seed, EVERYTHING - {"rest"})  # FuseOps has faults.
    assert result.passed or not measurer_of(graph).check(Plan()).passed, (result, plan)


@pytest.mark.parametrize(
    ("spec", "fusion", "fused", "apart"),
    [
        (("dense", 8, 16, 24, "gelu"), "epilogues", ["PRODUCT"], ["PRODUCT", "ROWS"]),
        (("dense", 8, 16, 24, "norm"), "norms", ["PRODUCT_ROWS"], ["PRODUCT", "ROWS"]),
        (("attention", 2, 9, 8), "attention", ["ATTENTION"], ["PRODUCT_ROWS", "PRODUCT"]),
        (("stem", ("NCHW", 1, 9, 3), 8, 3, 1, 2), "pools", ["PRODUCT_SWEEP"], ["PRODUCT", "SWEEP"]),
        (
            ("expand", ("NHWC", 1, 9, 4), 8, 3, 1, ""),
            "depthwise",
            ["PRODUCT_SWEEP"],
            ["PRODUCT", "SWEEP"],
        ),
    ],
)
def test_each_fusion_joins_its_kernels(spec, fusion, fused, apart):
    assert forms(graph_of(spec)) == fused
    assert forms(graph_of(spec), EVERYTHING - {fusion}) == apart


@pytest.mark.parametrize("op", ["exp", "erf", "tanh", "sigmoid"])
def test_fast_functions_from_the_smallest_to_the_largest(op):
    sizes = np.concatenate([np.logspace(-30, 30, 600), np.linspace(0, 12, 1200)])
    builder = GraphBuilder()
    x = builder.input("x", (2 * len(sizes),))
    measurer = measurer_of(builder.build([builder.call(op, x)]))
    data = np.concatenate([sizes, -sizes]).astype(np.float32)
    measurer.space.remembered("inputs", lambda: {"x": data})
    plan = Plan(uses=EVERYTHING)
    [call] = measurer.space.calls(plan).values()
    assert (
        measurer.check(plan._replace(schedules=((call.kernel.key, Tiling(lanes=8)),))).verdict
        == "ok"
    )


@pytest.mark.parametrize("tile", [2, 4])
def test_winograds_matrices_correlate(tile):
    rng, (data, filters, result) = np.random.default_rng(0), transforms(tile)
    d, g = rng.standard_normal(tile + 2), rng.standard_normal(3)
    np.testing.assert_allclose(result @ ((filters @ g) * (data @ d)), np.correlate(d, g))


@pytest.mark.parametrize("algorithm", ["winograd2", "winograd4"])
@pytest.mark.parametrize("outlier", [1e8, np.inf, np.nan])
def test_an_outlier_spoils_no_result_of_winograds_method_that_it_is_not_part_of(algorithm, outlier):
    builder, rng = GraphBuilder(), np.random.default_rng(0)
    weight = builder.constant(rng.standard_normal((8, 8, 3, 3), np.float32))
    image = builder.input("x", (1, 8, 11, 11))
    graph = builder.build([builder.call("nn.conv2d", image, weight, padding=1)])
    space, plan = measurer_of(graph).space, Plan(uses=EVERYTHING)
    [job] = space.kernels(plan)
    plan = plan._replace(schedules=((job.key, space.by_rules(job, (algorithm,))),))
    for y, x in (0, 0), (3, 4), (6, 6), (10, 9):
        data = choose_arguments(graph)["x"].copy()
        [right] = relay_gym.evaluate(graph, {"x": data})
        data[0, 5, y, x] = outlier
        [got] = space.ask(PlanRunner.run, *space.program(plan), [data]).unwrap()["outputs"]
        near = np.s_[..., max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
        right[near] = relay_gym.evaluate(graph, {"x": data})[0][near]
        np.testing.assert_allclose(got, right, rtol=1e-4, atol=2e-4)


def test_winograds_tolerance_covers_no_real_mistake():
    builder, rng = GraphBuilder(), np.random.default_rng(0)
    weight = builder.constant(rng.standard_normal((8, 8, 3, 3), np.float32))
    graph = builder.build([builder.call("nn.conv2d", builder.input("x", (1, 8, 10, 10)), weight)])
    plain = choose_arguments(graph)
    [right] = relay_gym.evaluate(graph, plain)
    right[0, 0, 0, 0] += 0.002 * math.sqrt(np.mean(right**2))
    assert Expectation(graph, plain, winograd=4).judge([right]).verdict == "wrong-result"


@given(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=2, max_size=4), st.randoms())
def test_a_view_is_what_numpy_gives(shape, random):
    buffer = np.arange(math.prod(shape))
    view, array = View.plain(shape), buffer.reshape(shape)
    for _ in range(4):
        order, axis = random.sample(range(len(shape)), len(shape)), random.randrange(len(shape))
        view, array = view.transposed(order), array.transpose(order)
        taken = range(random.randrange(array.shape[axis]), array.shape[axis], random.choice([1, 2]))
        try:
            view, array = view.sliced(axis, taken), array.take(taken, axis)
            new = random.sample(array.shape, len(shape))
            view, array = view.reshaped(new), array.reshape(new)
        except Unviewable:
            pass
        np.testing.assert_array_equal(view.of(buffer), array)
