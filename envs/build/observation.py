"""GraphBuild's observation: the latest values of the graph, and the pending choice."""

from __future__ import annotations

import copy
import functools
import math
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from relay_gym.envs.base import Observation
from relay_gym.envs.build.actions import NAMED_CHOICES
from relay_gym.graph.choices import MAX_OPTIONS, Choice
from relay_gym.graph.construction import WINDOW, Construction, Vocabulary
from relay_gym.graph.ir import FLOATS, INTEGERS, Array, Node, Shape, Value

OPERANDS = 5
"""The edges shown for each operation."""

DIMS = 5
"""The trailing dimensions shown for each value."""

KINDS = ("input", "parameter", "constant", "result")
CHOICES = (
    *("other", "none", *NAMED_CHOICES, "target", "opt_level"),
    *("dtype", "rank", "dim", "axis", "layout", "kernel", "stride", "dilation", "padding"),
    *("output_padding", "groups", "channels", "units", "ceil_mode", "count_include_pad"),
    *("more", "sliced", "begin", "end", "center", "scale", "pad_mode", "pad_value", "alpha"),
    *("transpose_a", "transpose_b", "reduced", "keepdims", "exclude", "output_size", "method"),
)
"""The kinds of choice that the observation tells apart."""

_CHOICE_INDEX = {name: index for index, name in enumerate(CHOICES)}
_DTYPE_GROUPS = (*((dtype,) for dtype in FLOATS), INTEGERS, ("bool",))
_USES, _LATEST, _TAKEN = -3, -2, -1
VALUE_FEATURES = len(KINDS) + len(_DTYPE_GROUPS) + 1 + DIMS + 3
OPTION_FEATURES = 4


class Observer:
    """Keeps the arrays of one episode up to date, at a cost that does not grow with the graph."""

    def __init__(self, vocabulary: Vocabulary, passes: Sequence[str], max_ops: int) -> None:
        self._operators, self._max_ops = vocabulary.index, max_ops
        self._passes = {name: index for index, name in enumerate(passes)}
        self._shown = 0
        self._instead: Observation = {}
        """What a subclass shows in place of some arrays. It is replaced, and never changed."""
        self._arrays: Observation = {
            name: np.zeros(box.shape, box.dtype) for name, box in self._boxes().items()
        }

    @property
    def space(self) -> spaces.Dict:
        return spaces.Dict(dict(self._boxes()))

    def show_graph(self, construction: Construction) -> None:
        """Take in the values that were added since the last call."""
        builder = construction.builder
        rows, edges = self._arrays["tensors"], self._arrays["edges"]
        rows[:, _LATEST] = 0
        for value in builder.values[max(self._shown, len(builder.values) - WINDOW) :]:
            slot = value.id % WINDOW
            if value.id >= WINDOW:
                edges[edges == slot + 1] = 0
            rows[slot] = _features(value.kind, value.shape, value.dtype)
            self._show_producer(slot, builder.producers.get(value.id), len(builder.values) - WINDOW)
        for value in builder.nodes[-1].outputs[-WINDOW:] if builder.nodes else ():
            rows[value.id % WINDOW, _LATEST] = 1
        self._shown = len(builder.values)

    def remember(self, choice: Choice, option: Any, node: Node | None) -> None:
        """Take in an option that was taken, and the operation that it completes."""

    def show_passes(self, row: int, names: Collection[str]) -> None:
        """Row 0 holds the passes that rewrite the graph, and row 1 those chosen to compile it."""
        self._arrays["passes"][row] = 0
        self._arrays["passes"][row, [self._passes[name] for name in names]] = 1

    def observe(self, construction: Construction, choice: Choice | None) -> Observation:
        seen = {name: array.copy() for name, array in (self._arrays | self._instead).items()}
        taken, operator = construction.taken, construction.operator
        seen["choice"][:] = (
            0 if operator is None else self._operators[operator.name] + 1,
            _CHOICE_INDEX.get("none" if choice is None else choice.name, 0),
            min(len(taken), 63),
            construction.ops_left,
        )
        for option in taken:
            if type(option) is Value:
                seen["tensors"][option.id % WINDOW, _TAKEN] = 1
        if choice is not None and choice.name not in NAMED_CHOICES:
            seen["options"][: len(choice.options)] = _option_rows(*choice.options)
        return seen

    def copy(self) -> Observer:
        twin = copy.copy(self)
        twin._arrays = {name: array.copy() for name, array in self._arrays.items()}
        return twin

    def _show_producer(self, slot: int, node: Node | None, oldest: int) -> None:
        rows, edges = self._arrays["tensors"], self._arrays["edges"]
        edges[slot] = 0
        unknown = len(self._operators)
        self._arrays["operators"][slot] = self._operators.get(node.op, unknown) + 1 if node else 0
        if node and node.outputs[0].id % WINDOW == slot:
            for position, operand in enumerate(node.inputs[:OPERANDS]):
                if operand.id >= oldest:
                    edges[slot, position] = operand.id % WINDOW + 1
                    rows[operand.id % WINDOW, _USES] = (1 + rows[operand.id % WINDOW, _USES]) / 2

    def _boxes(self) -> dict[str, spaces.Box]:
        count = len(self._operators)
        limits = np.array([count, len(CHOICES) - 1, 63, self._max_ops])
        return {
            "tensors": spaces.Box(0, 1, (WINDOW, VALUE_FEATURES), np.float32),
            "operators": spaces.Box(0, count + 1, (WINDOW,), np.int32),
            "edges": spaces.Box(0, WINDOW, (WINDOW, OPERANDS), np.int32),
            "choice": spaces.Box(0 * limits, limits, dtype=np.int32),
            "options": spaces.Box(-1, 1, (MAX_OPTIONS, OPTION_FEATURES), np.float32),
            "passes": spaces.Box(0, 1, (2, len(self._passes)), np.float32),
        }


def _squashed(number: float) -> float:
    """Into (-1, 1), with room between small whole numbers: 1 gives 0.33, 2 gives 0.44."""
    size = math.log2(1 + abs(number))
    return math.copysign(size / (2 + size), number)


@functools.lru_cache(maxsize=4096)
def _features(kind: str, shape: Shape, dtype: str) -> Array:
    dims = [0.0] * DIMS + [_squashed(dim) for dim in shape]
    flags = [kind == name for name in KINDS] + [dtype in group for group in _DTYPE_GROUPS]
    return np.array([*flags, min(len(shape) / 8, 1), *dims[-DIMS:], 0, 0, 0], np.float32)


@functools.lru_cache(maxsize=1024)
def _option_rows(*options: Any) -> Array:
    """A row is (1, the number, 0, 0), or (1, 0, two numbers that stand for the text)."""
    rows = []
    for option in options:
        if isinstance(option, int | float):
            rows.append((1.0, _squashed(option), 0.0, 0.0))
        else:
            code = zlib.crc32(str(option).encode())
            rows.append((1.0, 0.0, math.sin(code), math.cos(code)))
    return np.array(rows, np.float32)
