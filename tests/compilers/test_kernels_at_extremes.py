"""The kernels of Optimize-v2 are right on data that no random check holds."""

import functools

import numpy as np
import pytest
from kernel_plans import graph_of, run, start

import relay_gym
from relay_gym.compilers.tuning.measurer import Measurer, find_machine
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.profiles import Form
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace
from relay_gym.compilers.tuning.tiled.space import TiledSpace

LOWEST = np.finfo("float32").min
UNORDERED = np.float32([3, np.nan, -np.inf, 1, np.inf, np.nan, -2, np.inf, 0, 1] * 4)


def assert_right(body, x, exact=False, rtol=0):
    shape = ", ".join(map(str, x.shape))
    graph = relay_gym.parse(f"def @main(%x: Tensor[({shape}), {x.dtype}]) {{ {body} }}")
    results = run(start(graph, exact=exact).follow(State.heuristic), x)
    for got, wanted in zip(results, relay_gym.evaluate(graph, {"x": x}), strict=True):
        if rtol:
            np.testing.assert_allclose(got, wanted, rtol)
        else:
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integers_wrap_and_no_index_escapes_its_clamp_by_that(dtype):
    ends = np.iinfo(dtype)
    x = np.array(
        [ends.min, ends.max, ends.max // 2 + 2, 46341, 65535, 3037000500 % ends.max], dtype
    )
    body = """
        %square = multiply(%x, %x); %zero = zeros_like(%x);
        (less(add(%x, %x), %x), less(%square, %zero), maximum(abs(%x), %zero),
         maximum(negative(%x), %zero), take(%x, cast(%square, dtype="int32"), mode="clip"))
    """
    assert_right(body, np.tile(x, 8))


@pytest.mark.parametrize("op", ["nn.softmax", "nn.log_softmax"])
def test_a_softmax_of_a_product_holds_where_all_is_masked(op):
    x = np.float32([[LOWEST], [-1e20], [1e10], [-1e9]]).repeat(1000, 1)
    assert_right(f"{op}(multiply(%x, 0.3f))", x, rtol=1e-5)


def test_a_quotient_stays_within_the_domain_of_a_root():
    body = "(sqrt(subtract(1f, divide(%x, 255f))), sqrt(subtract(divide(%x, 41f), 1f)))"
    assert_right(body, np.float32([41, 255] * 16), rtol=1e-6)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_the_average_of_equal_numbers_is_that_number(layout):
    x = np.full((1, 41, 41, 41), 255, "float32")
    assert_right(f'floor(nn.avg_pool2d(%x, pool_size=[1, 41], layout="{layout}"))', x)


@pytest.mark.parametrize(
    "body",
    [
        "(sort(%x), argsort(%x, is_ascend=False))",
        'argsort(%x, dtype="float64")',
        "%top = topk(%x, k=19); (%top.0, %top.1)",
        "searchsorted(cumsum(ones_like(%x)), %x)",
    ],
)
def test_a_nan_sorts_above_infinity(body):
    assert_right(body, UNORDERED)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
def test_a_float_that_fits_no_index_stays_within_the_table(source, dtype):
    body = f'take(%table, cast(abs(%x), dtype="{dtype}"))'
    inputs = f"%table: Tensor[(256), float32], %x: Tensor[(32), {source}]"
    state = start(relay_gym.parse(f"def @main({inputs}) {{ {body} }}")).follow(State.heuristic)
    x = np.array([7.9, 300, 60000, np.finfo(source).max, np.inf, np.nan, 0, 255] * 4, source)
    (got,) = run(state, table := np.arange(1, 257, dtype="float32"), x)
    assert np.isin(got, table).all() and got[[0, 6, 7]].tolist() == [8, 1, 256]


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_an_average_pool_of_integers_does_not_wrap(dtype):
    body = "(nn.avg_pool2d(%x, pool_size=[3, 3], padding=[1, 1]), nn.global_avg_pool2d(%x))"
    assert_right(body, np.full((1, 2, 7, 7), np.iinfo(dtype).max, dtype))


def test_quantised_int32_keeps_all_its_digits():
    body = """(qnn.requantize(%x, 0.5f, -3, 1f, 0, out_dtype="int32"),
               qnn.add(%x, negative(%x), 1f, 5, 1f, 0, 1f, 0))"""
    assert_right(body, np.int32([2**31 - 1, 2**30 + 5, 2**24 + 1, 1] * 4))


def test_an_exact_tanh_keeps_its_digits_near_zero():
    assert_right("tanh(%x)", np.logspace(-20, 1, 32, dtype="float32"), exact=True, rtol=1e-6)


def test_attention_follows_a_mask_that_is_an_input():
    graph = graph_of(lambda b: b.attention(lambda scores: b.call("add", scores, b.x(2, 40, 40))))
    state, inputs = start(graph).follow(State.heuristic), relay_gym.random_inputs(graph)
    assert state.kernels[0].profile.form == Form.MASKED_ATTENTION
    mask = list(inputs.values())[-1]
    mask[0, :, 9:], mask[1, :20, 17:], mask[1, 30:, :35] = -np.inf, np.finfo("float32").min, -np.inf
    mask[1, 3] = np.finfo("float32").min
    (got,), (wanted,) = run(state, *inputs.values()), relay_gym.evaluate(graph, inputs)
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("op", ["atan2", "log_add_exp", "floor_divide", "floor_mod"])
def test_a_function_of_two_holds_at_the_extremes(op):
    numbers = np.float32([-np.inf, -90, -2, -0.0, 0, 0.1, 1, 3, 100, 1e8, np.inf, np.nan])
    y, x = np.meshgrid(numbers, numbers)
    graph = graph_of(lambda b: b.call(op, b.x(12, 12), b.x(12, 12)))
    (got,) = run(start(graph).follow(State.heuristic), y, x)
    (wanted,) = relay_gym.evaluate(graph, dict(zip(("x0", "x1"), (y, x), strict=True)))
    np.testing.assert_allclose(got, wanted, 1e-6, 1e-7)


@pytest.mark.parametrize("space", [ProgramSpace, TiledSpace])
def test_a_whole_quotient_or_logarithm_stays_whole(space):
    def write(b):
        x, n = b.x(20), b.constant(41.0)
        quotient, logarithm = b.call("divide", x, n), b.call("log2", b.x(20))
        return b.call("add", b.call("floor", quotient), b.call("ceil", logarithm))

    measurer = Measurer(space(graph_of(write), "relax", find_machine("native", 1), ()))
    n = np.arange(20, dtype="float32")
    (got,) = run(State(measurer).follow(State.heuristic), 41 * n, 2**n)
    np.testing.assert_array_equal(got, 2 * n)


@pytest.mark.parametrize(
    ("op", "x"),
    [
        ("mean", np.full(256, 200, "uint8")),
        ("mean", np.full(3, 2e9, "int32")),
        ("cumsum", np.ones(300, bool)),
    ],
)
def test_a_sum_of_small_types_does_not_wrap(op, x):
    graph = graph_of(lambda b: b.call(op, b.x(len(x), dtype=x.dtype.name), axis=0))
    (got,) = run(start(graph).follow(State.heuristic), x)
    assert got.tobytes() == relay_gym.evaluate(graph, {"x0": x})[0].tobytes()


def test_a_second_mask_may_hide_all_that_the_first_lets_through():
    def masking(b, scores):
        visible, lowest = b.constant(np.tri(128, dtype=bool)), np.finfo("float32").min
        return b.call("add", b.call("where", visible, scores, b.constant(lowest)), b.x(128))

    graph = graph_of(lambda b: b.attention(functools.partial(masking, b), 128))
    inputs = relay_gym.random_inputs(graph)
    list(inputs.values())[-1][0] = np.finfo("float32").min
    (got,) = run(start(graph).follow(State.heuristic), *inputs.values())
    np.testing.assert_allclose(got, relay_gym.evaluate(graph, inputs)[0], atol=1e-4)


def test_float16_is_summed_in_32_bits():
    ones = np.ones((8, 4096), "float16")
    graph = graph_of(lambda b: b.call("nn.dense", b.x(8, 4096, dtype="float16"), b.constant(ones)))
    assert (run(start(graph).follow(State.heuristic), ones)[0] == 4096).all()


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ["max", "min", "argmax", "argmin"])
def test_an_extreme_keeps_nans_and_infinities(op, axis):
    graph = graph_of(lambda b: b.call(op, b.x(21, 21), axis=[axis]))
    x = np.random.default_rng(0).standard_normal((21, 21), np.float32)
    x[0], x[1], x[2, 0], x[3, 20], x[4, [7, 12]] = -np.inf, np.inf, np.nan, np.nan, np.nan
    x = np.ascontiguousarray(x if axis else x.T)
    (got,) = run(start(graph).follow(State.heuristic), x)
    np.testing.assert_array_equal(got, getattr(np, op)(x, axis))


@pytest.mark.parametrize(
    ("how", "axis", "size"),
    [("update", 0, 3), ("add", 1, 1), ("mul", 2, 3), ("min", -1, 3), ("max", 1, 3), ("mean", 0, 2)],
)
def test_a_scatter_takes_its_updates_in_order_and_keeps_nans(how, axis, size):
    shape, rng = [6, 7, 20], np.random.default_rng(0)
    places, updates = rng.integers(-size, size, shape), rng.standard_normal(shape, np.float32)
    shape[axis], updates[0, 0, 0] = size, np.nan
    inputs = {"x0": rng.standard_normal(shape, np.float32), "x1": places, "x2": updates}
    inputs["x0"][-1, -1, -1] = np.nan
    graph = graph_of(lambda b: b.scatter(b.x(*shape), b.x(6, 7, 20, dtype="int64"), how, axis))
    (got,) = run(start(graph, 2).follow(State.heuristic), *inputs.values())
    np.testing.assert_allclose(got, relay_gym.evaluate(graph, inputs)[0], atol=1e-5)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("op", ["log", "erf", "sin", "cos"])
def test_a_function_on_vectors_from_end_to_end(op, exact):
    x = np.float32(
        [
            *np.logspace(-44, 38 if op in ("log", "erf") else 8, 500),
            0,
            -1,
            np.inf,
            -np.inf,
            np.nan,
            1,
            1.0001,
        ]
    )
    graph = graph_of(lambda b: b.call(op, b.x(len(x))))
    state = start(graph, exact=exact).follow(State.heuristic)
    (wanted,) = relay_gym.evaluate(graph, {"x0": x})
    np.testing.assert_allclose(run(state, x)[0], wanted, rtol=1e-6, atol=2e-6 * (op != "log"))
