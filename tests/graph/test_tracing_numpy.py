import functools
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import relay_gym
from relay_gym import trace
from relay_gym.core.errors import Notice
from relay_gym.graph.tracing import TraceError, relay

RNG = np.random.default_rng(0)
W = RNG.standard_normal((5, 6), np.float32)
KERNEL = RNG.standard_normal((2, 3, 3), np.float32)
ORDER = np.array([2, 0, -1])


def data(seed, shape=(3, 4, 5)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(function, shape=(3, 4, 5)):
    """Trace on one input and compare on another, so that nothing frozen can pass."""
    graph = trace(function, data(1, shape))
    wanted = function(data(2, shape))
    wanted = list(wanted) if isinstance(wanted, tuple | list) else [wanted]
    got = relay_gym.evaluate(graph, {graph.inputs[0].name: data(2, shape)})
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)
    return graph


def ints(x):
    return (x * 5).astype(np.int32)


CASES = {
    "arithmetic": lambda x: (2 - x) * x / (abs(x) + 1) + x**2 - (-x) ** 3 + 2**x + (+x),
    "roots": lambda x: [abs(x) ** p for p in (0.5, -0.5, 1.7, -1, 0)],
    "unary": lambda x: [f(x) for f in (np.exp, np.sinh, np.cosh, np.expm1, np.arcsinh, np.sign)],
    "logs": lambda x: [f(abs(x)) for f in (np.log, np.log1p, np.log2, np.log10, np.reciprocal)],
    "scipy": lambda x: (scipy.special.erf(x), scipy.special.expit(x)),
    "ties": lambda x: (np.round(np.floor(x * 4) / 2), x.round(1), np.ceil(x), np.trunc(x)),
    "division": lambda x: (x // 0.7, x % 0.7, ints(x) // -3, ints(x) % 3, *divmod(ints(x), 2)),
    "promotion": lambda x: (
        x * np.float64(2),
        ints(x) / 2,
        ints(x) + x,
        (x > 0) + 1,
        ints(x) > 0.5,
    ),
    "logic": lambda x: ((x > 0) & ~(x > 1) | (x < -1), (x > 0) ^ (x > 1), (x > 0) + (x < -1)),
    "finite": lambda x: [f(np.where(x > 1, np.inf, x)) for f in (np.isinf, np.isfinite, np.isnan)],
    "clip": lambda x: (np.clip(x, 0, 1), x.clip(min=0), np.clip(x, None, x[0]), np.maximum(x, 0)),
    "reductions": lambda x: (x.sum(), x.mean(axis=(0, 2)), np.max(x, axis=-1, keepdims=True)),
    "more reductions": lambda x: (
        x.prod(1),
        x.var(1, ddof=1),
        np.std(x),
        (x > 0).sum(0),
        x.sum(()),
    ),
    "truth": lambda x: ((x > 1).any(1), np.all(x > -1, axis=0), np.maximum.reduce(x)),
    "positions": lambda x: (x.argmax(), np.argmin(x, axis=1), ints(x).argmax(-1, keepdims=True)),
    "scans": lambda x: (x.cumsum(), np.cumprod(x, axis=2), np.diff(x, 2), np.add.accumulate(x)),
    "running extremes": lambda x: (
        np.maximum.accumulate(x),
        np.multiply.accumulate(x > 0, dtype=bool),
    ),
    "inverses": lambda x: (np.arcsin(x / 4), np.arccos(x / 4), np.arctan(x), np.arctan2(x, x[0])),
    "bits": lambda x: (ints(x) & 3, ints(x) | 5, ~ints(x) ^ 6, ints(x) << 2, ints(x) >> 1),
    "sorts": lambda x: (np.sort(x), np.sort(x > 0, None), x.argsort(0), np.argsort(x, axis=None)),
    "stable sorts": lambda x: np.argsort(ints(x).astype(np.int8), kind="stable"),
    "sort in place": lambda x: (y := x.copy()).sort(axis=1) or y,
    "searches": lambda x: (
        np.searchsorted([-1, 0, 1], x),
        np.sort(x[0, 0]).searchsorted(0, "right"),
    ),
    "scalar positions": lambda x: (x.sum().argmax(), x[:1, :1, :1].argmin(1), (x > 0).argmax(1)),
    "repeats": lambda x: (
        x.repeat(2),
        x.repeat([1, 2, 0], 0),
        np.tile(x[0], (2, 1, 3)),
        np.tril(x[0, 0]),
    ),
    "norms": lambda x: (np.linalg.norm(x), np.linalg.norm(x, 1, axis=1, keepdims=True)),
    "products": lambda x: (x @ W, x[0] @ W, x[0, 0] @ W, W.T @ x[0, 0], x[0, 0] @ x[1, 1]),
    "batched products": lambda x: (x @ x.mT, W.T @ x.mT, x[0, 0] @ x.mT, x[:, None] @ x.mT),
    "dots": lambda x: (x.dot(W), np.outer(x[0], x[1, 0]), np.tensordot(x, x, ([0, 1], [0, 1]))),
    "einsum": lambda x: (
        np.einsum("bij,bkj->bik", x, x),
        np.einsum("...j,jk", x, W),
        np.einsum("abc->ca", x),
        np.einsum("abc,cd,abc->da", x, W, x),
    ),
    "shapes": lambda x: (x.reshape(-1, 5), x.ravel(), x.T, x.transpose(1, 0, 2), x.swapaxes(0, 1)),
    "axes": lambda x: (np.expand_dims(x, (0, 2)).squeeze(0), np.moveaxis(x, 0, -1), x.flatten()),
    "joins": lambda x: (
        np.concatenate([x, x], axis=-1),
        np.stack([x, x], axis=-1),
        np.hstack([x, x]),
    ),
    "low joins": lambda x: (np.vstack([x[0, 0], x[1]]), np.append(x, 1), np.stack([x.sum(), 1])),
    "joined rows": lambda x: (np.stack(x, 1), np.concatenate(x), np.tile(x.sum(), 3)),
    "splits": lambda x: (*np.split(x, 2, axis=1), *np.array_split(x, 2), *np.split(x, [1, 3], -1)),
    "rearranging": lambda x: (np.roll(x, 2, axis=1), np.flip(x), np.tile(x, 2), x.repeat(2, 0)),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 2, axis=-1).max(-1),
    "triangles": lambda x: (np.tril(x), np.triu(x, k=1), x.diagonal(0, 1, 2)),
    "pads": lambda x: (np.pad(x, 1), np.pad(x, (1, 2), constant_values=3), np.pad(x, 2, "wrap")),
    "indices": lambda x: (x[ORDER], x[:, ORDER, ORDER], x[ORDER, :, 1], x[[0, 1], ..., None]),
    "fixed mask": lambda x: x[:, np.arange(4) > 1],
    "traced indices": lambda x: (x[ints(x[0, 0]) % 3 - 3], np.take(W, 0) + x.take(x.argmax())),
    "along": lambda x: np.take_along_axis(x, x.argmax(1, keepdims=True), axis=1),
    "rows": lambda x: sum(row * index for index, row in enumerate(x)),
    "like": lambda x: (
        np.zeros_like(x) + x,
        np.full_like(x, 2) * x,
        np.broadcast_to(x[0], x.shape),
    ),
    "empty parts": lambda x: np.concatenate([x[:0], x]),
    "relay": lambda x: relay.nn.max_pool1d(
        relay.nn.conv1d(x[:, :3], KERNEL, padding=1), pool_size=2
    ),
    "relay tuples": lambda x: (relay.concatenate(relay.split(x, indices_or_sections=3), axis=1),),
    "relay numbers": lambda x: relay.nn.pad(x, 1, pad_width=[(0, 1)] * 3),
    "identity": lambda x: x,
}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_computes_what_numpy_does(name):
    check(CASES[name])


@pytest.mark.parametrize(
    ("function", "operators"),
    [
        *((getattr(np, op), op) for op in ("sinh", "log2", "square", "isnan", "sort", "argsort")),
        (np.arctan, "atan"),
        (lambda x: x.cumsum(1), "cumsum"),
        (lambda x: x.prod(1), "prod"),
        (lambda x: x.argmax(1), "isnan any cast where argmax maximum cast"),
        (lambda x: x.astype("int32").argmax(1), "cast argmax maximum cast"),
        (lambda x: (x > 0).any(1), "greater any"),
        (lambda x: np.fmod(x, 0.7), "mod"),
        (lambda x: x[::-1], "reverse"),
        (lambda x: np.tile(x, 2), "tile"),
        (np.tril, "trilu"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_function_that_graphs_have_becomes_that_operator(function, operators):
    assert [node.op for node in check(lambda x: function(x)).nodes] == operators.split()


def test_compiled_positions_are_those_of_the_first_nan():
    def positions(x):
        return x.argmax(1), x.argmin(1), x.argmax(), x.astype("float16").argmin(0)

    nan, inf = np.nan, np.inf
    x = np.array([[1, nan, 3, 0], [inf, -inf, nan, nan], [-inf] * 4, [2, 5, 5, 2]], "float32")
    got = relay_gym.run(trace(positions, data(0, (4, 4))), {"x": x})
    assert [each.tolist() for each in got] == [each.tolist() for each in positions(x)]


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: x[i],
        lambda x, i: x[[0, 1], i],
        lambda x, i: x[i, [0, 1]],
        lambda x, i: x.take(i, 1),
        lambda x, i: np.take_along_axis(x, i[None].repeat(2, 1)[:, :3], 0),
        lambda x, i: x.__setitem__(i, 1) or x,
        lambda x, i: x.__setitem__((0, i), 1) or x,
    ],
)
def test_an_index_past_the_end_is_an_error_as_in_numpy(program):
    x, inside = data(0, (3, 3)), np.array([-3, 2])
    graph = trace(program, x, np.array([0, 1]))
    [got] = relay_gym.evaluate(graph, {"x": x, "i": inside})
    np.testing.assert_array_equal(got, program(x.copy(), inside))
    for compute in (relay_gym.evaluate, relay_gym.run):
        for stray in (3, -7):
            with pytest.raises(relay_gym.Error, match="gets the index"):
                compute(graph, {"x": x, "i": [stray, 0]})


def test_in_place_writes_reach_every_view():
    def program(x):
        y = x * 2
        row, flat = y[1], y.reshape(-1)
        row += 1
        y[:, ::2, 1] = x[:, :2, 0]
        y.T[0] *= 3
        y[y < -1] = 0
        y[[0, 2]] -= 1
        np.exp(y[0], out=y[2])
        np.add.at(y, ([0, 0], [1, 1]), x[0, :2])
        total = before = x.sum()
        total += 1
        out = np.empty_like(x, shape=(2, 5))
        out[0], out[1] = y[0, 0], 7
        return y, row, flat, total, before, out

    check(program)


@given(st.data())
def test_any_index_reads_and_writes_as_in_numpy(source):
    shape = (3, 4, 2)
    basic = hnp.basic_indices(shape, allow_newaxis=True)
    key = source.draw(basic | hnp.integer_array_indices(shape))

    def program(x):
        y = x.copy()
        y[key] += 1
        view = x[key] * 2
        return (y, view) if view.size else y

    check(program, shape)


def test_the_examples_are_left_as_they_were():
    def program(x):
        x += 1
        return x

    example = data(0)
    trace(program, example)
    np.testing.assert_array_equal(example, data(0))


def test_inputs_take_the_arguments_names_and_other_arguments_are_fixed():
    def program(x, state, scale, *, mask):
        return {"y": x * scale + state[0] + state[1]["c"], "rest": [mask, None]}

    graph = trace(program, data(0), (data(1), {"c": data(2)}), 3, mask=data(3) > 0)
    assert [value.name for value in graph.inputs] == ["x", "state_0", "state_1_c", "mask"]
    assert [value.dtype for value in graph.outputs] == ["float32", "bool"]


def test_a_result_that_is_no_tensor_is_left_out_with_a_notice():
    with pytest.warns(Notice, match="object is no tensor"):
        assert len(trace(lambda x: (x, object()), data(0)).outputs) == 1


def test_closed_over_arrays_become_named_parameters():
    class Layer:
        def __init__(self):
            self.weights = {"first": W.copy()}

        def __call__(self, x):
            return x @ self.weights["first"]

    bias, layer = data(5, (6,)), Layer()
    graph = check(lambda x: (layer(x) + bias + bias) @ W.T)
    assert [value.name for value in graph.parameters] == ["layer.weights.first", "bias", "W"]
    np.testing.assert_array_equal(graph.parameters[2].data, W)
    assert [node.op for node in graph.nodes].count("nn.dense") == 1
    assert trace(functools.partial(lambda x, w: x @ w, w=W), data(0)).parameters[0].name == "w"


def test_an_array_that_changes_between_uses_is_recorded_each_time():
    def program(x):
        step = np.ones(5, np.float32)
        x = x + step
        step *= 3
        return x * step

    check(program)


def test_a_wrong_shape_fails_at_the_users_line():
    def program(x):
        y = x + 1
        return y @ y

    with pytest.raises(relay_gym.Error, match="matmul fails on the examples") as caught:
        trace(program, data(0))
    assert str(caught.value).startswith(f"{__file__}:{inspect.getsourcelines(program)[1] + 2}: ")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def fill_plain(x):
    out = np.zeros(x.shape)
    out[0, 0, 0] = x.sum()
    return out


def add_to_plain(x):
    out = np.zeros(x.shape)
    out += x
    return out


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"bool\(\).*control flow"),
        (lambda x: x * float(x.max()), r"float\(\)"),
        (lambda x: x * x.max().item(), r"\.item\(\)"),
        (lambda x: x.tolist(), r"\.tolist\(\)"),
        (lambda x: x[: x.argmax() % 2 + 1], "depends on the inputs"),
        (lambda x: np.roll(x, x.argmax()), "depends on the inputs"),
        (lambda x: x.reshape(x.argmax() % 2 + 1, -1), "`shape` depends on the inputs"),
        (lambda x: np.expand_dims(x, axis=x.argmax() % 2), "depends on the inputs"),
        (lambda x: np.split(x, [x.argmax() % 2 + 1]), "depends on the inputs"),
        (lambda x: x.sum(x.argmax() % 2), "`axis` depends on the inputs"),
        (np.asarray, r"np\.asarray\(\)"),
        (lambda x: W[x.argmax(-1)], "indexing a plain array"),
        (lambda x: x[x > 0], "boolean mask"),
        (lambda x: np.append(x, x[x > 100]), "boolean mask"),
        (lambda x: np.where(x > 100), "depends on the data"),
        (np.median, "operator median"),
        (np.cbrt, "operator cbrt"),
        (np.fft.fft, "numpy.fft.fft"),
        (lambda x: x.nonzero(), "nonzero"),
        (lambda x: x.sum(where=x > 0), "sum.*where"),
        (lambda x: x.reshape(-1, order="F"), "order"),
        (lambda x: x * 1j, "complex"),
        (lambda x: relay.nn.conv2d(x, W), "nn.conv2d.*rank 4"),
        (fill_plain, "np.zeros_like"),
        (add_to_plain, "plain array"),
        (lambda x: None, "returns no tensor"),
    ],
)
def test_what_cannot_be_traced_is_named(program, named):
    with pytest.raises(TraceError, match=named):
        trace(program, data(0))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: trace(3, data(0)), "function or a module"),
        (lambda: trace(np.exp, [1.0]), "at least one example"),
        (lambda: trace(lambda x: x, data(0), data(0)), "do not fit"),
        (lambda: trace(lambda x: x, np.zeros((0, 2))), "x is empty"),
        (lambda: trace(lambda x: x, np.array(["a"])), "dtype"),
        (lambda: trace(relay.nn.rulu, data(0)), "Did you mean 'nn.relu'"),
    ],
)
def test_bad_usage_is_a_clear_error(call, named):
    with pytest.raises(relay_gym.Error, match=named):
        call()


def test_a_long_program_needs_no_deep_recursion():
    graph = trace(lambda x: functools.reduce(lambda y, _: -y, range(3000), x), data(0))
    assert len(graph.nodes) == 3000


def test_numpy_tracing_and_the_kernels_load_neither_torch_nor_tvm():
    script = (
        "import sys; from relay_gym.benchmarks import get_benchmark;"
        "get_benchmark('benchmark://kernels-v0/mlp-second').graph;"
        "assert not {'torch', 'tvm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
