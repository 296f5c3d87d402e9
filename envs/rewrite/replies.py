"""Rewrite for whole answers: any equivalent program counts, whether or not the rules reach it."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter

import numpy as np

from relay_gym.core.errors import Error, UsageError
from relay_gym.envs.answers import Grade, TextForm
from relay_gym.envs.rewrite.env import RewriteEnv
from relay_gym.envs.written_programs import fenced, last_program, signature
from relay_gym.graph.equivalence import difference
from relay_gym.graph.ir import FLOATS, Graph, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.rules import cost, costs
from relay_gym.graph.text import to_relay
from relay_gym.graph.text.printer import listing

_USEFUL = {
    "matmul",
    "add",
    "multiply",
    "transpose",
    "reshape",
    "concatenate",
    "strided_slice",
    "sum",
}
_TENSOR = re.compile(r"meta\[relay\.Constant\]\[(\d+)\]")
_MOST_WORK = 1 << 30
"""Arithmetic and elements that an answer may have beyond ten times the original's."""

_PROMPT = f"""Rewrite this Relay program into a cheaper one that computes the same for all inputs \
and weights. You earn log2 of its cost, {{cost:,.0f}}, over the cost of yours.
An operation costs its multiply-adds, up to {costs.BYTE} for each byte that it reads or writes, \
and up to {costs.CALL:,} for its call. Equal operations count once. Arguments marked as parameters \
are weights, and what depends on weights and constants alone is free.

{{program}}

Answer with the whole program, with the same arguments and outputs. Approximations and narrower \
types do not count. A new constant is a number such as 2f. Write a tensor constant as it stands.
Operators, with their defaults: {{signatures}}. Relay's other operators are allowed too."""


def _prompt(env: RewriteEnv) -> str:
    graph = env.graph
    signatures = "; ".join(map(signature, sorted({node.op for node in graph.nodes} | _USEFUL)))
    return _PROMPT.format(
        cost=cost(graph), program=fenced(listing(graph)[0]), signatures=signatures
    )


def grade(original: Graph, reply: str) -> Grade:
    """A reply that is wrong, or no cheaper, earns 0, as keeping the original does."""
    try:
        graph = _with_arguments_of(original, last_program(reply))
        _check_types(original, graph)
        before, after = cost(original), cost(graph)
        if after >= before:
            return Grade(0.0, f"it costs {after:,.0f}, and the original {before:,.0f}")
        if found := difference(original, graph):
            return Grade(0.0, f"the programs differ: {found}")
    except Error as error:
        return Grade(0.0, f"{error!s:.300}")
    return Grade(math.log2(before / after), f"it is equivalent, and costs {after:,.0f}")


def _with_arguments_of(original: Graph, written: Graph) -> Graph:
    """The original says which arguments are weights, and what its tensor constants hold."""
    # The parser takes a constant without data for an argument, and names it by its number.
    arguments = {_TENSOR.sub(r"constant_\1", name): x for name, x in _tensors(original).items()}
    arguments |= {value.name: value for value in original.inputs + original.parameters}

    def known(value: Value) -> Value:
        ours = arguments.get(value.name)
        if not ours or ours.type != value.type:
            raise UsageError(f"the original has no argument %{value.name} of {value.type}")
        return ours._replace(id=value.id)

    graph = written.with_values(map(known, written.inputs + written.parameters))
    return graph.needed_for(graph.outputs)


def _check_types(original: Graph, graph: Graph) -> None:
    """The reference computes every float in float64, so it would not notice a narrower one."""
    wanted, given = ([value.type for value in each.outputs] for each in (original, graph))
    if wanted != given:
        raise UsageError(f"the outputs must be {', '.join(map(str, wanted))}")
    before, after = _elements(original), _elements(graph)
    widest = max((dtype for dtype in before if dtype in FLOATS), key=_width, default="float64")
    for dtype in after.keys() & FLOATS:
        if _width(dtype) < _width(widest) and after[dtype] > before[dtype]:
            raise UsageError(f"it computes more in {dtype} than the original, which is inexact")
    if _work(graph) > 10 * _work(original) + _MOST_WORK:
        raise UsageError("it does too much work on its weights to be checked")


def _elements(graph: Graph) -> Counter[str]:
    counts = Counter[str]()
    for value in (value for node in graph.nodes for value in node.outputs):
        counts[value.dtype] += value.size
    return counts


def _width(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def _work(graph: Graph) -> int:
    steps = sum(get_operator(node.op).effort(node).steps for node in graph.nodes)
    return steps + 64 * _elements(graph).total()


def _grade_episode(env: RewriteEnv, reply: str) -> Grade:
    if env.settings["reward"] != "cost":
        raise UsageError("a whole answer is graded with the default reward")
    return grade(env.graph, reply)


def _answer(env: RewriteEnv) -> str:
    """Constants go by their numbers in the prompt. Only a program with new ones brings its data."""
    start, graph = env.fork(), env.graph
    start.apply(dataclasses.replace(env.state, actions=()))
    known = {_content(value): name for name, value in _tensors(start.graph).items()}
    names = {name: known.get(_content(value), "") for name, value in _tensors(graph).items()}
    text = to_relay(graph).partition("\n")[2]
    if all(names.values()):
        text = _TENSOR.sub(lambda found: names[found[0]], text.partition("#[metadata]")[0])
    return fenced(text)


def _tensors(graph: Graph) -> dict[str, Value]:
    """The constants that a listing shows without their data, by the names that it gives them."""
    named = ((name, graph.values[id_]) for id_, name in listing(graph)[1].items())
    return {name: value for name, value in named if _TENSOR.fullmatch(name)}


def _content(value: Value) -> object:
    return value.type, np.asarray(value.data).tobytes()


TEXT = TextForm(_prompt, _grade_episode, _answer)
