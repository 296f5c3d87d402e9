"""A formula as code: on one vector of a stage's result, or on whole rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tvm import tirx

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Code,
    Expr,
    Tensor,
    across,
    column_start,
    ramp,
    read,
    splat,
)
from relay_gym.compilers.backends.relax.worker.tiled.functions import EXACT, FAST
from relay_gym.compilers.kernels.panels import Columns
from relay_gym.compilers.kernels.stages import REDUCTIONS, Formula, Operand

_REDUCERS = {"sum": (EXACT["add"], 0.0), "max": (EXACT["maximum"], -math.inf)}


class Context:
    """The code so far, and the tensors that operands stand for."""

    def __init__(self, buffers: Mapping[int, Any], threads: int, fast_math: bool) -> None:
        self.code, self.buffers = Code(), dict(buffers)
        self.threads, self.fast_math = threads, fast_math
        self.in_cache: dict[Operand, Tensor] = {}
        """For what one stage hands the next: the block of it that exists now."""

    def tensor(self, operand: Operand) -> Tensor:
        return self.in_cache.get(operand) or Tensor(self.buffers[operand.argument], operand.view)


class Row:
    """One row of a formula."""

    def __init__(
        self, context: Context, formula: Formula, batch: Expr, row: Expr, lanes: int
    ) -> None:
        self.context, self.code, self.steps = context, context.code, formula.steps
        self.lanes, self.target = lanes, formula.target
        self.tensors = {
            operand: context.tensor(operand).at(batch, row).bound(self.code)
            for operand in (*formula.loads, formula.target)
        }

    def finish(self, column: Expr, own: Expr, place: Expr | None = None) -> None:
        """Store one vector, by default in its own column. The formula has no reductions."""
        known = {i: own for i, step in enumerate(self.steps) if step.op == "own"}
        self._store(column, known, column if place is None else place)

    def fill(self) -> None:
        """Pass over the row once for each reduction, and once more to store it."""
        code, lanes, steps = self.code, self.lanes, self.steps
        columns = Columns(self.target.view.shape[2], lanes, 1)
        reductions = [i for i, step in enumerate(steps) if step.op in REDUCTIONS]
        dear = [i for i, step in enumerate(steps) if step.op in FAST and reductions]
        kept = {i: code.buffer("kept", columns.all_vectors * lanes) for i in dear}
        ready: dict[int, Callable[[Expr], Expr]] = {}
        for position in reductions:
            combine, neutral = _REDUCERS[steps[position].op]
            total = code.buffer("total", 1, lanes)
            code.store(total, 0, splat(neutral, lanes))
            with code.loop("vector", 0, columns.all_vectors) as vector:
                column = code.let(column_start(columns, vector), "column")
                slot = ramp(vector * lanes, lanes)
                known = {i: fetch(slot) for i, fetch in ready.items()}
                value = code.let(self._value(steps[position].operands[0], column, known))
                for i in known.keys() & kept.keys() - ready.keys():
                    code.store(kept[i], slot, known[i])
                    ready[i] = lambda slot, buffer=kept[i]: read(buffer, slot)  # type: ignore[misc]
                if columns.extent % lanes:  # The last vector overlaps the one before.
                    is_new = ramp(column, lanes) >= vector * lanes
                    value = tirx.Select(is_new, value, splat(neutral, lanes))
                code.store(total, 0, combine(read(total, 0), value))
            result = code.let(splat(across(code, combine, read(total, 0), lanes), lanes))
            ready[position] = lambda slot, result=result: result  # type: ignore[misc]
        with code.loop("vector", 0, columns.all_vectors) as vector:
            known = {i: fetch(ramp(vector * lanes, lanes)) for i, fetch in ready.items()}
            column = code.let(column_start(columns, vector), "column")
            self._store(column, known, column)

    def _store(self, column: Expr, known: dict[int, Expr], place: Expr) -> None:
        value = self._value(len(self.steps) - 1, column, known)
        self.tensors[self.target].store(self.code, place, self.lanes, value)

    def _value(self, position: int, column: Expr, known: dict[int, Expr]) -> Expr:
        """A product gets no variable, so that TVM can fuse it with the sum that takes it."""
        if position not in known:
            op, operands, number, source = self.steps[position]
            values = [self._value(operand, column, known) for operand in operands]
            if op == "number":
                value = splat(number, self.lanes)
            elif source:
                value = self.tensors[source].load(column, self.lanes)
            elif op in FAST and self.context.fast_math:
                value = FAST[op](self.code, *map(self.code.opaque, values))
            else:
                value = EXACT[op](*(values if op == "add" else map(self.code.opaque, values)))
            known[position] = value if op in ("multiply", "number") else self.code.opaque(value)
        return known[position]
