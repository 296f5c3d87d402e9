"""A program as arrays, with a row for each node. A move rewrites only the rows that it changes."""

from __future__ import annotations

import copy
import functools
import heapq
import math
from collections.abc import Iterable

import numpy as np
from gymnasium import spaces

from relay_gym.envs.base import Mask, Observation
from relay_gym.graph.ir import Shape
from relay_gym.graph.rules.costs import FUNCTIONS
from relay_gym.graph.rules.patterns import MOST_MOVES, Move
from relay_gym.graph.rules.program import Program
from relay_gym.graph.rules.table import RULES
from relay_gym.graph.rules.terms import ALONG_ONE_AXIS, REDUCTIONS, Term

OPERATORS = (
    *("none", "input", "parameter", "constant", "matmul", "add", "subtract", "multiply", "divide"),
    *("transpose", "reshape", "strided_slice", "aggregate", "broadcast_to", "nn.relu", "nn.conv2d"),
    *("nn.avg_pool2d", "nn.max_pool2d", *REDUCTIONS, *ALONG_ONE_AXIS, *FUNCTIONS, "other"),
)
WAYS = (
    ("none", 0),
    *((name, way) for name, rule in RULES.built_in.items() for way in range(len(rule))),
    ("other", 0),
)
"""Each direction of each built-in rule."""
COLUMNS = ("is_fixed", "is_output", "rank", "log_size", *(f"log_dim{n}" for n in range(-4, 0)))
OPERANDS = 3
"""So many are shown of a node's operands, and of the nodes on which a move's result is built."""

_OPERATORS = {name: number for number, name in enumerate(OPERATORS)}
_WAYS = {way: number for number, way in enumerate(WAYS)}
_LARGEST_LOG = 64


def observation_space(rows: int) -> spaces.Dict:
    return spaces.Dict(
        operators=spaces.Box(0, len(OPERATORS) - 1, (rows,), np.int16),
        nodes=spaces.Box(0, _LARGEST_LOG, (rows, len(COLUMNS))),
        costs=spaces.Box(0, 1, (rows,)),
        edges=spaces.Box(0, rows, (rows, OPERANDS), np.int16),
        moves=spaces.Box(0, len(WAYS) - 1, (rows, MOST_MOVES), np.int16),
        gains=spaces.Box(-1, 1, (rows, MOST_MOVES)),
        parts=spaces.Box(0, rows, (rows, MOST_MOVES * OPERANDS), np.int16),
        choice=spaces.Box(0, max(rows, len(WAYS)), (3,), np.int16),
        moves_left=spaces.Box(0, 1, (1,)),
    )


class Observer:
    """A node keeps its slot for life. The slots are shown in pages of `rows`."""

    def __init__(self, program: Program, rows: int) -> None:
        self.rows = rows
        self.slots: dict[int, int] = {}
        self.ids: list[int] = []
        """The node in each slot that has ever been used."""
        self._free: list[int] = []
        self._latest = -1, 0
        self._arrays = self._page()
        self.update(program, list(program.in_order()))

    def copy(self) -> Observer:
        twin = copy.copy(self)
        twin.slots, twin.ids, twin._free = self.slots.copy(), self.ids.copy(), self._free.copy()
        twin._arrays = {name: array.copy() for name, array in self._arrays.items()}
        return twin

    @property
    def pages(self) -> int:
        return -(-len(self.ids) // self.rows)

    def update(self, program: Program, changed: Iterable[int], latest: Move | None = None) -> None:
        """Show these nodes, living or not, as they are now."""
        living = []
        for id_ in changed:
            if id_ in program.nodes:
                living.append(id_)
            elif (slot := self.slots.pop(id_, None)) is not None:
                heapq.heappush(self._free, slot)
                for array in self._arrays.values():
                    array[slot] = 0
        for id_ in living:
            if id_ not in self.slots:
                self._place(id_)
        for id_ in living:
            self._write(program, id_)
        for name in program.outputs:
            self._arrays["nodes"][self.slots[name.id], COLUMNS.index("is_output")] = 1
        self._latest = (latest.node, _way(latest)) if latest else (-1, 0)

    def movable(self, page: int) -> Mask:
        """The rows at which a rule applies."""
        return self._arrays["moves"][page * self.rows : (page + 1) * self.rows, 0] > 0

    def observe(
        self, program: Program, page: int = 0, picked: int = -1, moves_left: float = 1
    ) -> Observation:
        """A row is named by its number plus 1. One on another page is 0, like none."""
        start, rows = page * self.rows, self.rows
        seen = {name: array[start : start + rows] for name, array in self._arrays.items()}
        for name in ("edges", "parts") if len(self.ids) > rows else ():
            seen[name] = np.where(
                (seen[name] > start) & (seen[name] <= start + rows), seen[name] - start, 0
            )
        marked = [self.slots.get(id_, -1) - start for id_ in (picked, self._latest[0])]
        choice = [row + 1 if 0 <= row < rows else 0 for row in marked]
        share = np.float32(1 / program.cost)
        return {
            **{
                name: seen[name].astype(np.int16)
                for name in ("operators", "edges", "moves", "parts")
            },
            "nodes": seen["nodes"].copy(),
            "costs": np.minimum(seen["costs"] * share, 1),
            "gains": np.minimum(np.maximum(seen["gains"] * share, -1), 1),
            "choice": np.array([*choice, self._latest[1]], np.int16),
            "moves_left": np.array([moves_left], np.float32),
        }

    def _page(self) -> Observation:
        whole = {"operators": (), "edges": (OPERANDS,), "moves": (MOST_MOVES,)}
        real = {"nodes": (len(COLUMNS),), "costs": (), "gains": (MOST_MOVES,)}
        return {
            name: np.zeros((self.rows, *shape), np.float32 if name in real else np.int32)
            for name, shape in (whole | real | {"parts": (MOST_MOVES * OPERANDS,)}).items()
        }

    def _place(self, id_: int) -> None:
        if not self._free:
            if len(self.ids) == len(self._arrays["costs"]):
                pairs = zip(self._arrays.items(), self._page().values(), strict=True)
                self._arrays = {name: np.concatenate([old, new]) for (name, old), new in pairs}
            self._free.append(len(self.ids))
            self.ids.append(id_)
        self.slots[id_] = slot = heapq.heappop(self._free)
        self.ids[slot] = id_

    def _write(self, program: Program, id_: int) -> None:
        node, moves, slot, arrays = (
            program.nodes[id_],
            program.moves(id_),
            self.slots[id_],
            self._arrays,
        )
        arrays["operators"][slot] = _OPERATORS.get(node.op.name, len(OPERATORS) - 1)
        arrays["nodes"][slot] = _features(node.fixed, node.type.shape)
        arrays["costs"][slot] = node.cost
        arrays["edges"][slot] = self._pointers(node.src)
        if moves or arrays["moves"][slot, 0]:
            rest = [0] * (MOST_MOVES - len(moves))
            parts = [row for move in moves for row in self._pointers(_names(move.term))]
            arrays["moves"][slot] = [*map(_way, moves), *rest]
            arrays["gains"][slot] = [*map(program.gain, moves), *rest]
            arrays["parts"][slot] = parts + rest * OPERANDS

    def _pointers(self, names: Iterable[Term]) -> list[int]:
        return ([self.slots[name.id] + 1 for name in names] + [0] * OPERANDS)[:OPERANDS]


def _way(move: Move) -> int:
    return _WAYS.get((move.rule, move.way), len(WAYS) - 1)


def _names(term: Term) -> list[Term]:
    return [term] if term.id >= 0 else [name for each in term.src for name in _names(each)]


@functools.lru_cache(maxsize=4096)
def _features(fixed: bool, shape: Shape) -> object:
    logs = [math.log2(size) for size in (math.prod(shape), *(1, 1, 1, 1, *shape)[-4:])]
    return np.minimum([fixed, 0, len(shape), *logs], _LARGEST_LOG).astype(np.float32)
