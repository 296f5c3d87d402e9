"""Composed functions beside NumPy, SciPy and PyTorch, from the smallest numbers to the largest."""

import numpy as np
import pytest
import scipy.special
import torch
from torch.nn import functional as F

import relay_gym
from relay_gym import trace
from relay_gym.graph.reference import bind, evaluate_exactly

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = ["float16", "float32", "float64"]
UNARY = "arccosh arcsinh arctanh cosh deg2rad exp2 expm1 log10 log1p log2 rad2deg rint sinh square"
NUMPY = {
    **{name: getattr(np, name) for name in UNARY.split()},
    "erfc": scipy.special.erfc,
    "softplus": lambda x: np.logaddexp(x, 0),
    "hundredths": lambda x: np.round(x, 2),
    "tens": lambda x: np.round(x, -1),
    "by two": lambda x: np.stack([x % 2, x // -2, np.fmod(x, 1)]),
}
TORCH = {
    **{name: getattr(F, name) for name in ("elu", "selu", "celu", "logsigmoid", "mish")},
    **{name: getattr(torch, name) for name in ("sinh", "asinh", "expm1", "log1p", "sign", "erfc")},
    "softplus": lambda x: F.softplus(x, threshold=40),
    "tens": lambda x: x.round(decimals=-1),
}
BINARY = [np.hypot, np.fmod, np.remainder, np.floor_divide]


def magnitudes(dtype, count=400):
    limits = np.finfo(dtype)
    exponents = np.linspace(np.log2(limits.smallest_subnormal), limits.maxexp, count, dtype=float)
    edges = [limits.max, 1 + limits.eps, 1 - limits.epsneg, 0.1, 1e-10, 25, 89, 710, np.inf, np.nan]
    sizes = np.concatenate([2**exponents, np.linspace(0, 30, count), edges]).astype(dtype)
    return np.concatenate([sizes, -sizes])


def in_own_dtypes(graph, inputs):
    """The reference, rounded after each operator as a compiled graph is."""

    def rounded(node, operands, results):
        pairs = zip(results, node.outputs, strict=True)
        return [result.astype(value.dtype).astype(result.dtype) for result, value in pairs]

    results = evaluate_exactly(graph, bind(graph, inputs), rounded)
    return [r.astype(value.dtype) for r, value in zip(results, graph.outputs, strict=True)]


def assert_close(got, wanted, name="", roundings=16):
    """An error in `x * x` grows in erfc's `exp(-x * x)`, as one in `x` would."""
    limits = np.finfo(wanted.dtype)
    roundings = 512 if name == "erfc" else roundings
    rtol = limits.eps * (2 if limits.bits == 16 else roundings)
    atol = limits.smallest_normal if name in ("erfc", "mish") else 2 * limits.smallest_subnormal
    np.testing.assert_allclose(got, wanted, rtol=rtol, atol=atol, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NUMPY)
def test_a_numpy_function_keeps_its_range_and_precision(name, dtype):
    x = magnitudes(dtype)
    graph = trace(lambda x: NUMPY[name](x), x)
    assert_close(*in_own_dtypes(graph, {"x": x}), NUMPY[name](x), name)
    if name not in ("hundredths", "tens"):  # NumPy's own scaling rounds and overflows.
        assert_close(*relay_gym.evaluate(graph, {"x": x}), NUMPY[name](x), name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TORCH)
def test_a_pytorch_function_keeps_its_range_and_precision(name, dtype):
    x = torch.from_numpy(magnitudes(dtype))
    graph = trace(lambda x: TORCH[name](x), torch.ones_like(x))
    # Element by element, since PyTorch's vectorised kernels overflow early.
    wanted = torch.stack([TORCH[name](number) for number in x]).numpy()
    assert_close(*in_own_dtypes(graph, {"x": x.numpy()}), wanted, name)


def pairs(dtype):
    a, b = np.meshgrid(*[magnitudes(dtype, 30)] * 2)
    return a.ravel(), b.ravel()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", BINARY)
def test_a_function_of_two_numbers_keeps_its_range_and_precision(function, dtype):
    a, b = pairs(dtype)
    graph = trace(lambda a, b: function(a, b), np.ones_like(a), np.ones_like(b))
    wanted, exact = function(a, b), function in (np.fmod, np.remainder)
    for (got,) in (run(graph, {"a": a, "b": b}) for run in (in_own_dtypes, relay_gym.evaluate)):
        assert_close(got, wanted, roundings=0 if exact else 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_results_are_exact(dtype):
    def program(x):
        return np.floor(np.log2(x)), np.log10(x[[0, -1]]), x // 0.1, np.exp2(np.log2(x[:-1]))

    x = np.array([*2.0 ** np.arange(15), 1000], dtype)
    graph, exact = trace(program, x), list(program(x))
    exact[1] = [0, 3]  # With AVX-512, NumPy's own float32 log10 of 1000 is not whole.
    for run in (in_own_dtypes, relay_gym.evaluate):
        for got, wanted in zip(run(graph, {"x": x}), exact, strict=True):
            np.testing.assert_array_equal(got, wanted)


def test_half_precision_statistics_do_not_overflow_on_the_way():
    x = torch.linspace(-200, 200, 64).half()
    got = in_own_dtypes(trace(lambda x: (x.var(), x.norm(), (x * 9).std()), x), {"x": x.numpy()})
    np.testing.assert_allclose(got, [x.var(), x.norm(), (x * 9).std()], rtol=2e-3)


@pytest.mark.slow
def test_the_formulas_hold_when_compiled():
    names = [name for name in NUMPY if name != "hundredths"]

    def program(x, a, b, i, j):
        return [NUMPY[name](x) for name in names] + [f(a, b) for f in BINARY] + [i // j, i % j]

    x, (a, b) = magnitudes("float32"), pairs("float32")
    i, j = np.meshgrid(*[np.arange(-4, 5)] * 2)
    inputs = {"x": x[~np.isnan(x)], "a": a, "b": b, "i": i, "j": j}
    got, wanted = relay_gym.run(trace(program, **inputs), inputs), program(**inputs)
    for name, ours, theirs in zip([*names, *map(str, BINARY)], got, wanted, strict=False):
        assert_close(ours, theirs, name)
    np.testing.assert_array_equal(got[-2:], wanted[-2:])
