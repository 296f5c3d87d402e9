"""A graph under construction, as a sequence of small choices.

GraphBuild shows these choices to an agent, a generator is a policy over them, and the list of
options taken makes the same graph again.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from relay_gym.core.errors import TypeCheckError, UsageError
from relay_gym.graph.builder import GraphBuilder, main_results
from relay_gym.graph.choices import Bounds, Call, Choice, Choices, New, Scope
from relay_gym.graph.ir import DTYPES, Graph, Node, Value
from relay_gym.graph.operators import Operator, get_opset
from relay_gym.graph.operators.registry import same_type
from relay_gym.graph.operators.sets import DEFAULT_BOUNDS

WINDOW = 64
"""Operands come from this many latest values, so a step costs the same in a graph of any size."""

FINISH = "finish"
"""The option that ends the graph, in place of another operator."""


class Vocabulary:
    """Operators and bounds, and which operators can start from which values."""

    def __init__(self, operators: Sequence[Operator], bounds: Bounds) -> None:
        self.operators, self.bounds = tuple(operators), bounds
        self.index = {operator.name: i for i, operator in enumerate(operators)}
        self._takers = {
            (rank, dtype): sum(
                op.generates(rank, dtype, bounds.rank) << i for i, op in enumerate(operators)
            )
            for rank in range(bounds.rank + 1)
            for dtype in DTYPES
        }
        self.input_ranks = range(1, bounds.rank + 1)
        self.starters = 0
        """The operators that can start from a new input, as a bit for each."""
        for rank in self.input_ranks:
            for dtype in bounds.dtypes:
                self.starters |= self._takers[rank, dtype]
        if not self.starters:
            raise UsageError("no operator of the set takes an input within the bounds")

    def takers(self, value: Value) -> int:
        """The operators that can start from `value`, as a bit for each."""
        return self._takers[len(value.shape), value.dtype] if self.admits(value) else 0

    def admits(self, value: Value) -> bool:
        return len(value.shape) <= self.bounds.rank and value.size <= self.bounds.size

    def __deepcopy__(self, memo: object) -> Vocabulary:
        return self


def get_vocabulary(
    opset: str | Iterable[str | Operator], bounds: Bounds | dict[str, Any] | None = None
) -> Vocabulary:
    """A set may have default bounds of its own."""
    if isinstance(opset, str) and isinstance(bounds, dict | None):
        bounds = DEFAULT_BOUNDS.get(opset, {}) | (bounds or {})
    return _vocabulary(get_opset(opset), Bounds.of(bounds))


_vocabulary = functools.lru_cache(maxsize=16)(Vocabulary)


@functools.lru_cache(maxsize=1024)
def _members(operators: tuple[Operator, ...], bits: int, finish: bool) -> tuple[Any, ...]:
    return (*[FINISH] * finish, *(op for i, op in enumerate(operators) if bits >> i & 1))


class Construction:
    """Adds up to `max_ops` operations to `start`. While `choice` is set, `take` an option of it.

    Each operation starts from an input or a result, so the graph stays connected. A new input
    is made only when no value can be used.

    With `typed=False` options ignore types. The first ill-typed operation then ends the
    construction and sets `error`; the graph can be printed, and is of no other use.
    """

    def __init__(
        self, vocabulary: Vocabulary, max_ops: int, start: Graph | None = None, typed: bool = True
    ) -> None:
        self.vocabulary, self.typed = vocabulary, typed
        self.builder = GraphBuilder(start)
        self.ops_left = max_ops
        self.error = ""
        self.operator: Operator | None = None
        self.main: Value | None = None
        """The value from which the latest typed operation started."""
        self.taken: list[Any] = []
        """The options taken so far within the pending operation."""
        self.usable: list[Value] = []
        """The values in the window that may be operands."""
        self.anchors: list[tuple[Value, int]] = []
        """The inputs and results among them, each with its `Vocabulary.takers`."""
        self.possible = 0
        """The operators that may come next, as a bit for each."""
        self.choice: Choice | None = None
        self._process: Choices[Node | None] | None = None
        inherited = self.builder.nodes
        hidden = {v.id for node in inherited for v in node.outputs[len(main_results(node)) :]}
        self._offer([value for value in self.builder.values[-WINDOW:] if value.id not in hidden])

    def take(self, option: Any) -> Node | None:
        """Take an option of `choice`. Returns the operation, if this completes one.

        Choices with a single option are taken at once.
        """
        if self.operator is None:
            if option == FINISH:
                self.choice = None
                return None
            self.operator = option
            self._process = self._operation(option)
            return self._resume(None)
        if self._process is None:
            self._replay()
        self.taken.append(option)
        return self._resume(option)

    def graph(self) -> Graph:
        """The operations that are complete."""
        return self.builder.build()

    def copy(self) -> Construction:
        twin = copy.copy(self)
        twin.builder, twin.taken = self.builder.copy(), [*self.taken]
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A generator cannot be copied, so a copy replays the pending operation when it goes on."""
        return self.__dict__ | {"_process": None}

    def _replay(self) -> None:
        assert self.operator is not None
        self._process = self._operation(self.operator)
        for option in (None, *self.taken):
            self._resume(option)

    def _resume(self, option: Any) -> Node | None:
        assert self._process is not None
        try:
            choice = self._process.send(option)
            while len(choice.options) == 1:
                choice = self._process.send(choice.options[0])
        except StopIteration as stop:
            node: Node | None = stop.value
            return node
        self.choice = choice
        return None

    def _operation(self, operator: Operator) -> Choices[Node | None]:
        vocabulary, builder = self.vocabulary, self.builder
        scope = Scope(vocabulary.bounds, self.usable, len(builder.values))
        operands, attrs = yield from (self._typed if self.typed else self._blind)(operator, scope)
        new = [builder.adopt(value) for value in scope.new_values]
        operands = [builder.values[value.id] for value in operands]
        try:
            builder.append(operator.name, operands, *operator.check(operands, attrs))
        except TypeCheckError as error:
            if self.typed:
                raise TypeCheckError(f"the choices of {operator.name} are wrong: {error}") from None
            self.error = str(error)
            like = same_type(*operands or builder.values)
            builder.append(operator.name, operands, operator.complete(attrs), [like])
        node = builder.nodes[-1]
        self.ops_left -= 1
        self.operator, self.taken, self._process = None, [], None
        self._offer([*new, *main_results(node)])
        return node

    def _typed(self, operator: Operator, scope: Scope) -> Choices[Call]:
        assert operator.choices is not None
        bit = 1 << self.vocabulary.index[operator.name]
        if existing := [value for value, takers in self.anchors if takers & bit]:
            main = yield Choice("main", existing)
        else:
            ranks = self.vocabulary.input_ranks
            takes = functools.partial(operator.generates, most_rank=scope.bounds.rank)
            dtypes = [d for d in scope.bounds.dtypes if any(takes(r, d) for r in ranks)]
            dtype = yield Choice("dtype", dtypes)
            main = yield from scope.input([r for r in ranks if takes(r, dtype)], dtype)
        self.main = main
        return (yield from operator.choices(scope, main))

    def _blind(self, operator: Operator, scope: Scope) -> Choices[Call]:
        bounds, ranks = scope.bounds, self.vocabulary.input_ranks
        if self.anchors:
            operands = [(yield Choice("main", [value for value, _ in self.anchors]))]
        else:
            operands = [(yield from scope.input(ranks, (yield Choice("dtype", bounds.dtypes))))]
        if (count := operator.operands) is None:
            count = yield Choice("operands", range(1, bounds.variadic + 1))
        while len(operands) < count:
            taken = yield Choice("operand", [*self.usable, *New])
            if isinstance(taken, New):
                shape = yield from scope.shape(range(bounds.rank + 1))
                taken = scope.new(taken, shape, operands[0].dtype)
            operands.append(taken)
        attrs = {}
        for name, attribute in operator.attrs.items():
            attrs[name] = yield from attribute.choose_blindly(name, bounds)
        return operands[: operator.operands], attrs

    def _offer(self, new: Sequence[Value]) -> None:
        """Move the window on, and ask for the next operator."""
        vocabulary, first = self.vocabulary, len(self.builder.values) - WINDOW
        new = [value for value in new if vocabulary.admits(value)]
        anchors = [(v, vocabulary.takers(v)) for v in new if v.kind in ("input", "result")]
        self.usable, self.anchors = self.usable + new, self.anchors + anchors
        while self.usable and self.usable[0].id < first:
            del self.usable[0]
        while self.anchors and self.anchors[0][0].id < first:
            del self.anchors[0]
        bits = 0 if self.typed else -1
        for _, takers in self.anchors:
            bits |= takers
        self.possible = bits or vocabulary.starters
        options = _members(vocabulary.operators, self.possible, bool(self.builder.nodes))
        self.choice = Choice("operator", options) if self.ops_left and not self.error else None
