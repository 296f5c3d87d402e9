"""The kernels of Optimize-v2 are right on data that no random check holds."""

import numpy as np
import pytest
from kernel_plans import run, start

import relay_gym
from relay_gym.compilers.tuning.state import State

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
