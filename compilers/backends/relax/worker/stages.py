"""Reading a TIR function: its stages, their loops, and how they walk through memory."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from relay_gym.compilers.backends.plans import Layout, Loop

_MOST_LOADS = 4000
_REPEATING = ("acos", "asin", "cosh", "sinh", "tan", "tanh")
"""TVM's formulas for these write out their operand up to five times."""


class Stage(NamedTuple):
    """One block of a function, with the loops that it had before any was split."""

    handle: Any
    block: Any
    loops: tuple[Loop, ...]

    @property
    def size(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    @property
    def reduces(self) -> bool:
        return any(loop.reduces for loop in self.loops)

    @property
    def target(self) -> Any:
        """The buffer that it writes."""
        return self.block.writes[0].source

    def loop_of(self, index: Any) -> int | None:
        """The loop whose variable is `index`."""
        variables = (item.var for item in self.block.iter_vars)
        return next((i for i, variable in enumerate(variables) if variable.same_as(index)), None)

    def loops_in(self, index: Any) -> set[int]:
        found = map(self.loop_of, tirx.analysis.undefined_vars(index))
        return {i for i in found if i is not None and self.loops[i].extent > 1}

    def packable(self, region: Any) -> tuple[int, ...]:
        """The loops along which `region` can be blocked: each is one of its several indices."""
        long = [axis.min for axis in region.region if self.loops_in(axis.min)]
        found = (self.loop_of(index) for index in long if len(long) > 1)
        return tuple(loop for loop in found if loop is not None)

    def contiguous(self, region: Any, layout: Layout | None) -> int | None:
        """The loop that steps through `region` one element at a time."""
        long = [axis for axis, extent in enumerate(region.source.shape) if int(extent) > 1]
        if not long:
            return None
        index = region.region[layout.axis if layout else long[-1]].min
        terms = [index.a, index.b] if isinstance(index, tirx.Add) else [index]
        terms = [index.a] if isinstance(index, tirx.Sub) else terms
        found = [i for i in map(self.loop_of, terms) if i in self.loops_in(index)]
        return min(found, default=None)


def attempt() -> contextlib.suppress:
    """A context for primitives that may not apply. TVM then leaves the function as it was."""
    return contextlib.suppress(s_tir.ScheduleError)


def read_stage(sch: Any, handle: Any) -> Stage | None:
    """The stage, or None unless it is a plain loop nest with constant bounds."""
    block, nest = sch.get(handle), [sch.get(loop) for loop in sch.get_loops(handle)]
    kinds = (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
    if not nest or len(nest) != len(block.iter_vars) or not block.writes or block.match_buffers:
        return None
    if not isinstance(nest[-1].body, s_tir.SBlockRealize):
        return None
    loops = []
    for loop, item in zip(nest, block.iter_vars, strict=True):
        if not isinstance(loop.extent, tirx.IntImm) or item.iter_type not in kinds:
            return None
        loops.append(Loop(loop.loop_var.name, int(loop.extent), item.iter_type == kinds[1]))
    return Stage(handle, block, tuple(loops))


def read_stages(sch: Any) -> list[Stage]:
    stages = (read_stage(sch, handle) for handle in sch.get_child_blocks(sch.get_sblock("root")))
    return [stage for stage in stages if stage and stage.size > 1]


def feeders(sch: Any, main: Stage, stages: list[Stage]) -> list[Stage]:
    """The stages that only prepare an operand of `main`, as padding does."""

    def readers(stage: Stage) -> list[Any]:
        return [sch.get(handle) for handle in sch.get_consumers(stage.handle)]

    return [stage for stage in stages if not stage.reduces and readers(stage) == [main.block]]


def inherited_layouts(
    stages: list[Stage], known: dict[Any, Layout], arguments: Any
) -> dict[Any, Layout]:
    """`known`, and for each inner buffer the layout of what it is made from, where that fits."""
    layouts = dict(known)
    for stage in stages:
        for region in stage.block.reads:
            layout = layouts.get(region.source)
            if (
                layout
                and stage.target not in arguments
                and len(region.region) == len(stage.target.shape)
            ):
                loop = stage.loop_of(region.region[layout.axis].min)
                if loop is not None and loop == stage.loop_of(
                    stage.block.writes[0].region[layout.axis].min
                ):
                    layouts.setdefault(stage.target, layout)
    return layouts


def main_stage(stages: list[Stage]) -> Stage:
    """The largest reduction, or else the largest stage; of equals, the last."""
    return max(stages[::-1], key=lambda stage: (stage.reduces, stage.size))


def open_function(function: Any) -> Any:
    return s_tir.Schedule(function, error_render_level="none")


def inline_chains(sch: Any) -> None:
    """Inline each stage that just one other reads, unless that would repeat its work."""
    if _would_explode(read_stages(sch)):
        return
    for handle in reversed(sch.get_child_blocks(sch.get_sblock("root"))):
        stage, consumers = read_stage(sch, handle), sch.get_consumers(handle)
        consumer = read_stage(sch, consumers[0]) if len(consumers) == 1 else None
        if stage and consumer and not stage.reduces and not _feeds_a_window(stage, consumer):
            with attempt():
                sch.compute_inline(handle)


def _would_explode(stages: list[Stage]) -> bool:
    """Each use of an inlined stage gets a copy, so a long chain can grow exponentially."""
    loads: dict[Any, int] = {}
    for stage in (stage for stage in stages if not stage.reduces):
        body = stage.block.body
        count = sum(loads.get(load.source, 1) for load in nodes(body, tvm.ir.TensorLoad))
        names = (call.op.name.rpartition(".")[2] for call in nodes(body, tvm.ir.Call))
        loads[stage.target] = count * 5 ** any(name in _REPEATING for name in names)
    return max(loads.values(), default=0) > _MOST_LOADS


def _feeds_a_window(stage: Stage, consumer: Stage) -> bool:
    """Whether inlining would compute an element of `stage` many times, or test bounds in a sum."""
    return consumer.size > stage.size or (consumer.reduces and tests_bounds(stage))


def tests_bounds(stage: Stage) -> bool:
    return any(call.op.name == "prim.if_then_else" for call in nodes(stage.block.body, tvm.ir.Call))


def nodes(root: Any, kind: Any) -> list[Any]:
    """The nodes of one kind in a statement or an expression."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
