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
        "%top = topk(%x, k=19); (%top.0, %top.1)",
        "searchsorted(cumsum(ones_like(%x)), %x)",
    ],
)
def test_a_nan_sorts_above_infinity(body):
    assert_right(body, UNORDERED)


def test_an_exact_tanh_keeps_its_digits_near_zero():
    assert_right("tanh(%x)", np.logspace(-20, 1, 32, dtype="float32"), exact=True, rtol=1e-6)
