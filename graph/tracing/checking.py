"""Comparing a finished graph with what its program gives on the examples, untraced."""

from __future__ import annotations

import functools
import itertools
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from relay_gym.core.errors import Error, Notice
from relay_gym.graph.ir import FLOATS, Array, Graph, Node, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.reference import bind, evaluate_exactly
from relay_gym.graph.tracing.errors import TraceError
from relay_gym.graph.tracing.nesting import closed_over

_LEVEL = {dtype: float(np.finfo(dtype).eps) ** (2 / 3) for dtype in FLOATS}
"""A relative error well above rounding: 2.4e-5 in float32."""
_NOISY_PAIRS = 3
_MARGIN = 4
_ACCUMULATING = ("sum", "mean", "prod", "cumsum", "cumprod")


def rewinder(program: Any) -> Callable[[], None]:
    """A function that puts the random generators that a program can reach back as they are now."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    steps: list[Callable[[], None]] = []
    sources: list[Any] = [found for _, found in closed_over(program, kinds).values()]
    for source in [np.random, random, *sources]:
        if isinstance(source, np.random.Generator):
            bits = source.bit_generator
            steps.append(functools.partial(setattr, bits, "state", bits.state))
        elif hasattr(source, "get_state"):
            steps.append(functools.partial(source.set_state, source.get_state()))
        elif not isinstance(source, random.SystemRandom):
            steps.append(functools.partial(source.setstate, source.getstate()))

    def rewind() -> None:
        for step in steps:
            step()

    return rewind


def check(graph: Graph, examples: Sequence[Array], run: Callable[[], list[Array]]) -> None:
    """Refuse a graph that differs from `run()` by more than rounding explains."""
    try:
        wanted = run()
    except Exception as error:
        return _unchecked(f"the program fails when it is run again: {error!r}")
    try:
        named = {value.name: data for value, data in zip(graph.inputs, examples, strict=True)}
        difference = _difference(graph, arguments := bind(graph, named), wanted)
    except (Error, MemoryError) as error:
        return _unchecked(f"the reference cannot evaluate it: {error}")
    if not difference:
        return None
    if not _repeats(run, wanted):
        return _unchecked("the program's result changes from call to call")
    if _orders_ties(graph, arguments):
        return _unchecked("it orders equal numbers, which keep their order only in the graph")
    raise TraceError(
        f"the graph does not compute what the program does on the examples: {difference}. The "
        "program may tell a traced value from a plain one, as `type(x)` and `a is b` do, or catch "
        "the tracer's errors, or keep state between calls, or leave the range of its dtype"
    )


def _unchecked(why: str) -> None:
    message = f"the graph stands for the first call, and was not compared with the program: {why}"
    warnings.warn(message, Notice, stacklevel=4)


def _repeats(run: Callable[[], list[Array]], earlier: list[Array]) -> bool:
    try:
        return all(_same(a, b).all() for a, b in zip(run(), earlier, strict=True))
    except Exception:
        return False


def _orders_ties(graph: Graph, arguments: Mapping[str, Array]) -> bool:
    nodes = [node for node in graph.nodes if node.op in ("argsort", "topk")]
    keys = _evaluate(graph.needed_for(node.inputs[0] for node in nodes), arguments)
    rows = (np.sort(x.swapaxes(n.attrs["axis"], -1)) for n, x in zip(nodes, keys, strict=True))
    return any(_same(x[..., 1:], x[..., :-1]).any() for x in rows)


def _same(a: Array, b: Array) -> Array:
    return np.asarray((a == b) | ((a != a) & (b != b)))


@np.errstate(all="ignore")
def _difference(graph: Graph, arguments: Mapping[str, Array], wanted: list[Array]) -> str:
    """Where the outputs differ, in words, or nothing."""
    ours = [f"{value.dtype}{list(value.shape)}" for value in graph.outputs]
    if ours != (theirs := [f"{data.dtype.name}{list(data.shape)}" for data in wanted]):
        return f"it gives {', '.join(ours)}, and the program {', '.join(theirs) or 'no tensor'}"
    got = _evaluate(graph, arguments)
    wrong = [_beyond_rounding(a, b) for a, b in zip(got, wanted, strict=True)]
    noisy_runs = _noisy_runs(graph, arguments)
    while any(mask.any() for mask in wrong):
        if (noisy := next(noisy_runs, None)) is None:
            index = next(index for index, mask in enumerate(wrong) if mask.any())
            at = tuple(np.argwhere(wrong[index])[0].tolist())
            found = got[index].astype(wanted[index].dtype)[at]
            return f"output {index} is {found!s} at {list(at)}, not {wanted[index][at]!s}"
        for index, (a, b, shaken) in enumerate(zip(got, wanted, noisy, strict=True)):
            steady = _same(a, shaken)
            if b.dtype.kind == "f":
                steady = steady | (_MARGIN * abs(shaken - a) < abs(a - b))
            wrong[index] = wrong[index] & steady
    return ""


def _beyond_rounding(got: Array, wanted: Array) -> Array:
    """Where the program itself gives no finite number, the graph may give anything."""
    if wanted.dtype.kind != "f":
        return np.asarray(got != wanted)
    finite = np.isfinite(wanted)
    allowed = _LEVEL[wanted.dtype.name] * float(np.max(abs(wanted), where=finite, initial=0))
    return np.asarray(finite & ~(abs(got - wanted) <= allowed + np.finfo(wanted.dtype).tiny))


def _noisy_runs(graph: Graph, arguments: Mapping[str, Array]) -> Iterator[list[Array]]:
    """Runs that show how far rounding may move each element, at a step or by cancellation.

    They come in pairs of opposite noise, so that a number near a step crosses it in one of them.
    """
    for seed, sign in itertools.product(range(_NOISY_PAIRS), (1, -1)):
        shake = functools.partial(_shaken, np.random.default_rng(seed), sign)
        leaves = graph.inputs + graph.parameters
        shaken = {value.name: shake(arguments[value.name], value, 1) for value in leaves}
        yield _evaluate(graph, shaken, shake, ties=sign > 0)


def _shaken(rng: np.random.Generator, sign: int, data: Array, value: Value, terms: int) -> Array:
    if value.dtype not in FLOATS:
        return data
    level = sign * _LEVEL[value.dtype] * math.sqrt(terms)
    return np.asarray(data * (1 + level * rng.standard_normal(value.shape)))


def _evaluate(
    graph: Graph,
    arguments: Mapping[str, Array],
    shake: Callable[[Array, Value, int], Array] | None = None,
    ties: bool = False,
) -> list[Array]:
    """The reference, with each result rounded to its dtype as in a compiled graph."""

    def after(node: Node, operands: list[Array], results: list[Array]) -> list[Array]:
        if ties and node.op in ("equal", "not_equal") and node.dtype in FLOATS:
            # Noise alone never makes two numbers equal, as rounding may.
            a, b = operands
            close = np.isclose(a, b, rtol=_MARGIN * math.sqrt(_LEVEL[node.dtype]), atol=0)
            return [np.asarray(close == (node.op == "equal"))]
        if shake and node.op not in ("max", "min"):  # A program may look for their results.
            terms = get_operator(node.op).numerics.terms(node) if node.op in _ACCUMULATING else 1
            results = [shake(*pair, terms) for pair in zip(results, node.outputs, strict=True)]
        pairs = zip(results, node.outputs, strict=True)
        return [r.astype(v.dtype, copy=False).astype(r.dtype, copy=False) for r, v in pairs]

    return evaluate_exactly(graph, arguments, after)
