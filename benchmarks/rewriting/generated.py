"""Random matrix programs, optimised and then scrambled by moves that can all be undone."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.graph.ir import Graph, Kind, Value
from relay_gym.graph.rules.converting import argument, to_graph
from relay_gym.graph.rules.patterns import Move, is_same
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.table import built_in_table
from relay_gym.graph.rules.terms import AGGREGATE, Op, Term, concatenate, constant, op
from relay_gym.graph.rules.trail import Trail


class Level(NamedTuple):
    operators: int
    """How many are drawn, before the scramble."""
    moves: int
    most_operators: int
    """The scramble stays within this many."""


LEVELS = {"default": Level(18, 500, 80), "hard": Level(32, 1200, 160)}

_SIZES = ((256, 512), (128, 256), (256,), (128, 256, 256, 512), (32, 256, 256, 256))
_FORMS = {
    "product": 6,
    "sum": 16,
    "scale": 3,
    "bias": 1,
    "transpose": 2,
    "function": 0.5,
    "selection": 0.7,
    "concatenation": 0.2,
}
_LONG = 7
"""An expression of this many operators is mostly a product of two of about equal length."""
_UPHILL = 0.7
"""The scramble passes over this share of the moves that would gain."""


def scrambled_graph(level: str, number: int) -> Graph:
    *_, (program, _) = scramble(level, number)
    return to_graph(program)


def scramble(level: str, number: int) -> Iterator[tuple[Program, Move | None]]:
    """The optimised program, and then each later one with its move that gives the one before.

    It is the same in every process, whatever rules a user has registered.
    """
    settings, rng = LEVELS[level], random.Random(f"{level} {number}")
    trail = Trail(_Drawing(rng).program(settings.operators))
    trail.descend(trail.program.operations())
    old, nodes, left, last = trail.program, trail.program.operations(), settings.moves, None
    yield old, None
    for _ in range(10 * settings.moves):
        moves = old.moves(rng.choice(nodes))
        if not moves or (move := rng.choice(moves)) == last:
            continue
        if 500 * old.gain(move) > old.cost and rng.random() < _UPHILL:
            continue
        (new := old.copy()).apply(move)
        fits = len(operations := new.operations()) <= settings.most_operators
        if fits and (back := _undoing(move, old, new)):
            yield new, back
            old, nodes, left, last = new, operations, left - 1, back
            if not left:
                return


def undone(steps: Sequence[tuple[Program, Move | None]], program: Program) -> Iterator[Move]:
    """Play a scramble backwards, on a program that equals its last but has ids of its own."""
    for theirs, back in reversed(steps):
        if back is None:
            return
        names: dict[int, Any] = {}
        for id_ in theirs.in_order():
            names[id_] = program.find(_renamed(theirs.nodes[id_], names))
        wanted = _renamed(back.term, names)
        move = next(m for m in program.moves(names[back.node].id) if is_same(m.term, wanted))
        yield move
        program.apply(move)


def _renamed(term: Term, names: Mapping[int, Term]) -> Term:
    return (
        names[term.id] if term.id >= 0 else term.over(tuple(_renamed(x, names) for x in term.src))
    )


def _undoing(move: Move, old: Program, new: Program) -> Move | None:
    for back in () if move.sibling else new.moves(move.node):
        if back.rule == move.rule and old.find(new.tidy(back.term)) is old.names[move.node]:
            return back
    return None


class _Drawing:
    """Draws an expression from its result down, so that all shapes fit. Some parts recur."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.sizes = rng.choice(_SIZES)
        self.arguments: list[Value] = []
        self.made: list[Term] = []

    def program(self, operators: int) -> Program:
        result = self.matrix(self.size(), self.size(), operators)
        return Program(built_in_table(), self.arguments).finish([result])

    def size(self) -> int:
        return self.rng.choice(self.sizes)

    def leaf(self, *shape: int, weight: float = 0.0) -> Term:
        kind: Kind = "parameter" if self.rng.random() < weight else "input"
        name = f"{'x' if kind == 'input' else 'w'}{len(self.arguments)}"
        self.arguments.append(Value(0, shape, "float32", kind, name))
        return argument(self.arguments[-1])

    def matrix(self, rows: int, columns: int, operators: int, weight: float = 0.0) -> Term:
        earlier = [x for x in self.made if x.dims == (rows, columns) and (weight or not x.fixed)]
        if operators:
            self.made.append(self.operation(rows, columns, operators - 1))
        elif earlier and self.rng.random() < 0.4:
            return self.rng.choice(earlier)
        else:
            self.made.append(self.leaf(rows, columns, weight=weight))
        return self.made[-1]

    def operation(self, rows: int, columns: int, rest: int) -> Term:
        rng, matrix = self.rng, self.matrix
        part, inner = rng.randint(0, rest), self.size()
        vector = rng.choice([(columns,), (rows, 1), ()])
        [form] = rng.choices(list(_FORMS), list(_FORMS.values()))
        if rest >= _LONG and rng.random() < 0.7:
            form, part = "product", rng.randint(rest // 3, rest - rest // 3)
        match form:
            case "product":
                return matrix(rows, inner, part) @ matrix(inner, columns, rest - part, weight=0.4)
            case "sum":
                return matrix(rows, columns, part) + matrix(rows, columns, rest - part)
            case "scale":
                return matrix(rows, columns, rest) * self.leaf(*vector, weight=0.5)
            case "bias":
                return matrix(rows, columns, rest) + self.leaf(columns, weight=1)
            case "transpose":
                return matrix(columns, rows, rest).mT
            case "function":
                result: Term = op(rng.choice(["nn.relu", "tanh"]))(matrix(rows, columns, rest))
                return result
            case "concatenation":
                halves = (matrix(rows, columns // 2, n) for n in (part, rest - part))
                return concatenate(-1, *halves)
        return self.selection(rows, matrix(inner, columns, rest))

    def selection(self, rows: int, x: Term) -> Term:
        """Some rows of `x`, or sums of its rows."""
        has = x.dim(-2)
        if has > rows and self.rng.random() < 0.4:
            return x.slice(-2, range(rows))
        gathers = self.rng.random() < 0.5
        count, most = (rows, has) if gathers else (has, rows)
        indices = constant(np.array(self.rng.choices(range(most), k=count), np.int64))
        take = Op("take", (("batch_dims", 0), ("mode", "clip")), (-2,))
        return x.applied(
            take if gathers else Op(AGGREGATE, (("count", rows),), (-2,)), (x, indices)
        )
