"""A trace computes what its program does, or is refused: types, memory, state and the check."""

import contextlib
import copy
import itertools
import numbers
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import relay_gym
from relay_gym import trace
from relay_gym.core.errors import Notice
from relay_gym.graph.tracing import TraceError, numpy_rules, trace_unchecked

pytestmark = pytest.mark.filterwarnings("error::relay_gym.core.errors.Notice")
libraries = pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def data(seed, shape=(2, 3)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(program, make=data):
    """Trace on one input and compare on another, so that nothing frozen can pass."""
    graph = trace(program, make(1))
    got = relay_gym.evaluate(graph, {graph.inputs[0].name: np.asarray(make(2))})
    wanted = program(make(2))
    for a, b in zip(got, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
        np.testing.assert_allclose(a, np.asarray(b), rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "question",
    [
        lambda x: isinstance(x, np.ndarray),
        lambda x: isinstance(x, np.generic),
        lambda x: np.isscalar(x.sum()),
        lambda x: np.isscalar(x),
        lambda x: isinstance(x[0, 0], np.ndarray),
        lambda x: isinstance(x[0, 0], np.floating),
        lambda x: isinstance(x.sum(dtype=float), float),
        lambda x: isinstance(x.argmax(), numbers.Integral),
        lambda x: np.iterable(x.sum()),
        lambda x: x.astype(x.dtype, copy=False) is x,
        lambda x: x.nbytes == 6 * x.itemsize,
    ],
)
def test_a_question_about_a_type_gets_numpys_answer(question):
    check(lambda x: x * 2 if question(x) else x + 100)


def test_a_scalar_example_stays_a_scalar():
    def program(x):
        before = x
        x += 1
        return before, x * np.isscalar(x)

    check(program, np.float32)


def test_assigning_a_shape_reshapes_that_array_alone():
    def program(x):
        y = x * 2
        same, view = np.atleast_1d(y), y[:]
        y.shape = (3, -1)
        y[0] += 1
        return y.sum(0), same, view

    check(program)


@pytest.mark.parametrize(("name", "new"), [("shape", 6), ("dtype", np.int32), ("flat", 0)])
def test_other_assignments_to_attributes_are_refused(name, new):
    with pytest.raises(TraceError, match=f"{name} = "):
        trace(lambda x: setattr(y := x.T, name, new) or y, data(0))


def write_through_reshape(x):
    y = x.reshape(-1)
    y += 1
    z = (x * 2).reshape(-1, 1)
    z[0] = 5
    return x, y, z


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "columns": lambda x: x[:, :3],
    "evenly spaced": lambda x: x[:, ::2],
    "rows": lambda x: x[1:],
}


@libraries
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_examples_layout_decides_what_is_a_view(layout, wrap):
    check(write_through_reshape, lambda seed: LAYOUTS[layout](wrap(data(seed, (4, 6)))))


def test_reversed_examples_and_copies_keep_their_layout_too():
    check(write_through_reshape, lambda seed: data(seed)[::-1])
    check(lambda x: write_through_reshape(copy.copy(x.T)))


def add_then_sum(a, b):
    a += 1
    return a + b


@libraries
def test_a_write_to_examples_that_share_memory_is_refused(wrap):
    x = wrap(data(0, (4, 4)))
    for pair in [(x, x), (x, x.T), (x[1:], x[:-1])]:
        with pytest.raises(TraceError, match=r"a is changed in place.*shares memory with b"):
            trace(add_then_sum, *pair)
    with pytest.raises(TraceError, match="shares memory with x"):
        trace(lambda a: add_then_sum(a, x), x)
    np.testing.assert_array_equal(x, data(0, (4, 4)))


@libraries
def test_examples_may_share_memory_where_no_write_shows(wrap):
    x = wrap(data(0, (4, 4)))
    assert len(trace(add_then_sum, x[:, :2], x[:, 2:]).nodes) == 2
    assert len(trace(lambda a, b: add_then_sum(a, b * 2), x, x).nodes) == 3


def test_a_write_to_elements_that_share_memory_is_refused():
    with pytest.raises(TraceError, match="shares memory with itself"):
        trace(add_then_sum, np.broadcast_to(data(0), (2, 2, 3)), data(1))
    with pytest.raises(TraceError, match="several elements share memory"):
        trace(lambda x: x.unfold(1, 2, 1).add_(1), torch.ones(2, 3))


def test_as_strided_on_a_view_sees_the_whole_storage():
    def program(x):
        y = torch.zeros(6)
        y[3:] = x[0]
        fixed = y[:3]
        return (
            fixed.as_strided((2, 2), (3, 1)),
            x[1].as_strided((2,), (2,)),
            x.T.as_strided([3], [1]),
        )

    check(program, lambda seed: torch.from_numpy(data(seed)))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", [np.matrix, np.ma.masked_array])
def test_an_example_with_arithmetic_of_its_own_is_refused(kind):
    with pytest.raises(TraceError, match="use plain arrays"):
        trace(lambda x: x * x, kind(data(0, (2, 2))))


def hides_the_error(x):
    with contextlib.suppress(Exception):
        return np.cbrt(x)
    return x


@pytest.mark.parametrize(
    ("program", "examples"),
    [
        (lambda x: x * 2 if type(x) is np.ndarray else x + 100, [data(0)]),
        (lambda x: x if type(x) is np.ndarray else x.T, [data(0)]),
        (lambda x: x.argmax() + (type(x) is np.ndarray), [data(0)]),
        (hides_the_error, [data(0)]),
        (lambda a, b: a if a is b else -a, [data(0)] * 2),
        (lambda x: x * (1.01 if torch.compiler.is_compiling() else 1), [torch.ones(3)]),
    ],
)
def test_a_graph_that_differs_from_its_program_is_refused(program, examples):
    with pytest.raises(TraceError, match="does not compute what the program does") as caught:
        trace(program, *examples)
    assert str(caught.value).startswith(__file__)


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(numpy_rules.RULES, "sin", numpy_rules.RULES["tan"])
    with pytest.raises(TraceError, match=r"output 1 is .* at \[0, 0\], not "):
        trace(lambda x: (x, np.sin(x)), data(0))


@libraries
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rounding_alone_refuses_nothing(wrap, dtype):
    def program(x):
        shares = abs(x) / abs(x).sum(0)
        product = x @ x.T
        return (
            (x - x.mean(0)).sum(0),
            (x + 100).var(0),
            (product * 50) // 1,
            shares.sum(0) == 1,
            (shares.sum(0) > 1).sum(),
            shares.sum(0).argmax(),
            shares.cumsum(0) >= 1,
            (x - x) / (x - x),
        )

    assert len(trace(program, wrap(data(0, (60, 70)).astype(dtype))).outputs) == 8


def test_another_order_of_equal_numbers_is_no_fault_of_the_graph():
    with pytest.warns(Notice, match="orders equal numbers"):
        graph = trace(lambda x: x.topk(3).indices, torch.zeros(20))
    assert relay_gym.evaluate(graph, {"x": np.arange(20)})[0].tolist() == [19, 18, 17]


def test_random_numbers_are_drawn_as_by_one_call():
    rng = np.random.default_rng(0)
    graph = trace(lambda x: x * rng.random() + np.random.rand() + random.random(), data(0))
    assert len(graph.nodes) == 3
    assert rng.random() == np.random.default_rng(0).random(2)[1]


def test_a_program_with_state_is_traced_at_its_first_call():
    def traced_by(tracer):
        calls = itertools.count(1)
        graph = tracer(lambda x: x * next(calls), data(0))
        np.testing.assert_array_equal(relay_gym.evaluate(graph, {"x": data(1)})[0], data(1))
        return next(calls) - 1

    assert traced_by(trace_unchecked) == 1
    with pytest.warns(Notice, match="changes from call to call"):
        traced_by(trace)
    with pytest.warns(Notice, match="fails when it is run again"):
        trace(lambda x, factors: x * factors.pop(), data(0), [2])


def test_a_value_kept_from_an_earlier_trace_is_refused():
    kept = []
    trace_unchecked(lambda x: kept.append(x * 2) or x, data(0))
    with pytest.raises(TraceError, match="earlier trace"):
        trace(lambda x: x + kept[0], data(0))


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(3, 3), None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0).cos()
        return self.linear(x) * self.table


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_module_can_be_trained_after_it_was_traced(mode):
    module = Caching()
    with mode():
        graph = trace(module, torch.ones(2, 3))
    assert [node.op for node in graph.nodes] == ["nn.dense", "nn.bias_add", "multiply"]
    module(torch.ones(2, 3)).sum().backward()
    torch.testing.assert_close(module.linear.bias.grad, 2 * module.table)


def test_a_lazy_module_is_refused_before_it_is_half_made():
    module = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(TraceError, match="run it once"):
        trace(module, torch.ones(2, 3))
    module(torch.ones(2, 3)).sum().backward()
    assert len(trace(module, torch.ones(2, 3)).parameters) == 2


@pytest.mark.slow
def test_a_pytorch_without_the_private_names_is_a_clear_error():
    script = (
        "import torch, torch._decomp, relay_gym; del torch._decomp.decomposition_table\n"
        "try: relay_gym.trace(torch.exp, torch.ones(1))\n"
        "except relay_gym.Error as error: print(error)"
    )
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert f"PyTorch {torch.__version__} cannot be traced" in said
