"""A formula as code, on one vector of one row."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from relay_gym.compilers.backends.relax.worker.tiled.code import (
    Code,
    Expr,
    Tensor,
    converted,
    kind_of,
    read,
    splat,
)
from relay_gym.compilers.backends.relax.worker.tiled.functions import EXACT, FAST, cast
from relay_gym.compilers.kernels.stages import REDUCTIONS, SCANS, Formula, Operand, Step


class Context:
    """The code so far, and the tensors that operands stand for."""

    def __init__(self, buffers: Mapping[int, Any], threads: int, fast_math: bool) -> None:
        self.code, self.buffers = Code(), dict(buffers)
        self.threads, self.fast_math = threads, fast_math
        self.in_cache: dict[Operand, Tensor] = {}
        """For what one stage hands the next: the block of it that exists now."""
        self.line = 0
        """That of the columns of the present stage."""
        self.skipped: dict[int, Expr] = {}
        """For a buffer that holds one plane of its tensor: the elements before that."""

    def tensor(self, operand: Operand) -> Tensor:
        if operand in self.in_cache:
            return self.in_cache[operand]
        tensor = Tensor(self.buffers[operand.argument], operand.view, self.line)
        return tensor.moved(0 - self.skipped.get(operand.argument, 0))


class Row:
    """A formula where the indices of all axes but the last are `at`."""

    def __init__(self, context: Context, formula: Formula, at: Sequence[Expr], lanes: int) -> None:
        self.context, self.code, self.steps = context, context.code, formula.steps
        self.lanes, self.target = lanes, formula.target
        self.tensors = {x: context.tensor(x).at(*at).bound(self.code) for x in formula.operands}

    def finish(self, column: Expr, own: Expr, place: Expr | None = None) -> None:
        """Store one vector, by default in its own column. The formula has no reductions."""
        known = {i: own for i, step in enumerate(self.steps) if step.op == "own"}
        self.store(column, known, column if place is None else place)

    def store(self, column: Expr, known: dict[int, Expr], place: Expr) -> None:
        value = self.value(len(self.steps) - 1, column, known)
        tensor, scattered = self._looked_up(self.target, column, known, self.lanes)
        self.code.store(tensor.buffer, sum(scattered, tensor.indices(place, self.lanes)), value)

    def value(self, position: int, column: Expr, known: dict[int, Expr], lanes: int = 0) -> Expr:
        """A product gets no variable, so that TVM can fuse it with the sum that takes it."""
        if position not in known:
            step, lanes = self.steps[position], lanes or self.lanes
            if step.source:
                value = self._load(step.source, column, known, lanes)
            else:
                values = [self.value(operand, column, known, lanes) for operand in step.operands]
                value = self._apply(step, values, lanes)
            known[position] = value if step.op == "multiply" else self.code.opaque(value)
        return known[position]

    def _apply(self, step: Step, values: list[Expr], lanes: int) -> Expr:
        if step.op == "number":
            return splat(step.number, lanes, step.dtype)
        values = values if step.op == "add" else list(map(self.code.opaque, values))
        if step.op == "cast":
            return cast(values[0], step.dtype)
        if step.op in FAST and self.context.fast_math and step.dtype == "float32":
            return FAST[step.op](self.code, *values)
        return EXACT[step.op](*values)

    def _load(self, source: Operand, column: Expr, known: dict[int, Expr], lanes: int) -> Expr:
        tensor, scattered = self._looked_up(source, column, known, lanes)
        if not scattered:
            return tensor.load(column, lanes)
        return read(tensor.buffer, sum(scattered, tensor.indices(column, lanes)))

    def _looked_up(
        self, operand: Operand, column: Expr, known: dict[int, Expr], lanes: int
    ) -> tuple[Tensor, list[Expr]]:
        """An index that is the same for a whole row moves the tensor. Others move each lane."""
        tensor, scattered = self.tensors[operand], []
        for position, stride in operand.view.lookups:
            if self._is_same_in_row[position]:
                index = converted(self.value(position, column, {}, 1), "int32")
                tensor = tensor.moved(index * stride)
            else:
                index = converted(self.value(position, column, known, lanes), "int32")
                scattered.append(index * splat(stride, *kind_of(index)))
        return tensor, scattered

    @functools.cached_property
    def _is_same_in_row(self) -> list[bool]:
        same: list[bool] = []
        for step in self.steps:
            moves = step.source and any(stride for _, stride in step.source.view.axes[-1])
            varies = moves or step.op in ("own", *REDUCTIONS, *SCANS)
            same.append(not varies and all(same[i] for i in step.operands))
        return same
