"""A `Schedule`, carried out with TVM's schedule primitives.

Loops are tiled while every buffer is still plain, and layouts are applied last. So the same steps
serve every operator in every layout.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tvm import s_tir, tirx

from relay_gym.compilers.backends.plans import Layout, Schedule
from relay_gym.compilers.backends.relax.worker.stages import (
    Stage,
    attempt,
    feeders,
    inherited_layouts,
    inline_chains,
    main_stage,
    nodes,
    open_function,
    read_stage,
    read_stages,
)

_SMALLEST_PARALLEL_STAGE = 1 << 13
_TASKS_FOR_BALANCE = 24
_FEW_TASKS = 8


def apply_schedule(
    function: Any,
    given: Sequence[Layout | None],
    weights: Sequence[bool],
    schedule: Schedule | None,
) -> tuple[Any, tuple[Layout | None, ...]]:
    """The scheduled function, and the layout in which it takes each argument.

    These are the `given` layouts, and those that the schedule chooses for `weights`.
    """
    if schedule is None and not any(given):
        return function, tuple(given)
    sch, arguments = open_function(function), function.params
    layouts = {buffer: layout for buffer, layout in zip(arguments, given, strict=True) if layout}
    if schedule:
        constants = set(itertools.compress(arguments, weights))
        try:
            layouts = _Scheduler(sch, schedule, layouts, constants).run()
        except s_tir.ScheduleError:  # As where two stages write one buffer, after calls in place.
            plainer = schedule._replace(cache_write=False) if schedule.cache_write else None
            return apply_schedule(function, given, weights, plainer)
    for buffer, layout in layouts.items():
        _transform_layout(sch, buffer, layout)
    module = _with_short_indices(sch.mod, function)
    return module["main"], tuple(layouts.get(buffer) for buffer in arguments)


def _with_short_indices(module: Any, original: Any) -> Any:
    """TVM loses a partition hint when it narrows the loop's variable later, so that is done now.

    The pass would narrow 64-bit data too, so such a function keeps its slower ragged tiles.
    """
    blocks = nodes(original.body, s_tir.SBlock)
    buffers = [region.source for block in blocks for region in (*block.reads, *block.writes)]
    if any("int64" in str(buffer.dtype) for buffer in buffers):
        return module
    return tirx.transform.ForceNarrowIndexToInt32()(module)


class _Scheduler:
    def __init__(
        self, sch: Any, schedule: Schedule, layouts: dict[Any, Layout], weights: set[Any]
    ) -> None:
        self.sch, self.schedule, self.weights = sch, schedule, weights
        inline_chains(sch)
        self.stages = read_stages(sch)
        self.arguments = set(sch.mod["main"].params)
        self.layouts = inherited_layouts(self.stages, layouts, self.arguments)
        self.sums: list[tuple[Any, Any]] = []  # each reduction and its outermost reduction loop

    def run(self) -> dict[Any, Layout]:
        """Schedule every stage. Returns the layouts that the loops expect."""
        sch, schedule = self.sch, self.schedule
        main = main_stage(self.stages)
        before = feeders(sch, main, self.stages)
        rest = [stage for stage in self.stages if stage is not main and stage not in before]
        if schedule.padding == "inline":
            before = [stage for stage in before if not self._inline(stage)]
        before += self._pack(self._reread(main))
        after = self._epilogue(main, rest) if schedule.cache_write else None
        outer = self._tile(self._reread(main), schedule, after)
        rest = [stage for stage in rest if stage is not after]
        if schedule.padding == "outer" and before:
            outer = outer[:1]
            before = [stage for stage in before if not self._follow_inside(stage, outer[0])]
        if schedule.parallel:
            self._parallel(outer)
        for stage in before + rest:
            self._follow(self._reread(stage))
        for handle, loop in self.sums:
            with attempt():
                sch.decompose_reduction(handle, loop)
        return self.layouts

    def _reread(self, stage: Stage) -> Stage:
        return stage._replace(block=self.sch.get(stage.handle))

    def _inline(self, stage: Stage) -> bool:
        with attempt():
            self.sch.compute_inline(stage.handle)
            return True
        return False

    def _pack(self, main: Stage) -> list[Stage]:
        """Block the operands along the vector axis. Returns the stages that now copy one."""
        schedule, copies = self.schedule, []
        for index, region in reversed(list(enumerate(main.block.reads))):
            if schedule.vector_axis not in main.packable(region):
                continue
            buffer, loops = region.source, [main.loop_of(axis.min) for axis in region.region]
            layout = Layout(loops.index(schedule.vector_axis), schedule.width, 0)
            if buffer in self.weights:
                if schedule.pack != "nothing":
                    self.layouts[buffer] = layout
            elif schedule.pack == "everything":
                if buffer in self.arguments:
                    copy = read_stage(self.sch, self.sch.cache_read(main.handle, index, "global"))
                    assert copy
                    copies.append(copy)
                    buffer = copy.target
                self.layouts[buffer] = layout
        return copies

    def _epilogue(self, main: Stage, rest: list[Stage]) -> Stage:
        """Give `main` a local buffer. Returns the stage that takes each element out of it."""
        sch = self.sch
        readers = [sch.get(handle) for handle in sch.get_consumers(main.handle)]
        shape = [loop.extent for loop in main.loops if not loop.reduces]
        for stage in rest:
            if readers == [sch.get(stage.handle)] and _takes_in_order(stage, main.target, shape):
                sch.set_scope(main.handle, 0, "local")
                break
        else:
            stage = Stage(sch.cache_write(main.handle, 0, "local"), None, main.loops)
        axis = self.schedule.vector_axis
        sch.transform_layout(
            main.handle, ("write", 0), lambda *i: (*i[:axis], *i[axis + 1 :], i[axis])
        )
        return stage

    def _tile(self, stage: Stage, schedule: Schedule, after: Stage | None = None) -> list[Any]:
        """Tile, order, vectorise and unroll a stage. Returns its loops over tiles."""
        sch, axis = self.sch, schedule.vector_axis
        if stage.loops[axis].reduces:
            return self._tile_partial_sums(stage, schedule)
        loops = list(sch.get_loops(stage.handle))
        tile = []
        if schedule.row_axis is not None:
            loops[schedule.row_axis], rows = self._split(loops[schedule.row_axis], schedule.rows)
            tile.append(rows)
        loops[axis], width = self._split(loops[axis], schedule.width)
        tile += sch.split(width, [None, schedule.lanes])
        spatial = [i for i, loop in enumerate(stage.loops) if not loop.reduces and i != axis]
        order = [i for i in spatial if stage.loops[i].extent > 1]
        order.insert(schedule.order, axis)
        short = [i for i in sorted([*spatial, axis]) if self._extent(loops[i]) == 1]
        units = [loops[i] for i in short]
        outer = [loops[i] for i in order if i not in short] or [units.pop()]
        sums = [loops[i] for i, loop in enumerate(stage.loops) if loop.reduces]
        if schedule.depth > 1:
            sums[0], deep = sch.split(sums[0], [None, schedule.depth])
            sums.append(deep)
        sch.reorder(*units, *outer, *sums, *tile)
        if after:
            sch.reverse_compute_at(after.handle, outer[-1], preserve_unit_loops=True)
            self._vectorize_inside(after.handle, len(spatial) + 1, axis, unroll=True)
        if sums:
            self.sums.append((stage.handle, sums[0]))
        long_sums = [loop for loop in sums if self._extent(loop) > 1]
        self._vectorize(long_sums[::-1][: schedule.unroll] + tile)
        return outer

    def _tile_partial_sums(self, stage: Stage, schedule: Schedule) -> list[Any]:
        """Vectorise along a reduction: each lane keeps its own sum, and a new stage adds them."""
        sch = self.sch
        _, lanes = self._split(sch.get_loops(stage.handle)[schedule.vector_axis], schedule.width)
        spatial = sum(not loop.reduces for loop in stage.loops)
        sch.reorder(*sch.get_loops(stage.handle)[schedule.vector_axis + 2 :], lanes)
        partial = sch.rfactor(lanes, -1)
        loops = list(sch.get_loops(partial))
        outer, sums = loops[:spatial], loops[spatial:-1]
        tile = list(sch.split(loops[-1], [None, schedule.lanes]))
        if schedule.row_axis is not None:
            outer[schedule.row_axis], rows = self._split(outer[schedule.row_axis], schedule.rows)
            tile.insert(0, rows)
        sch.reorder(*outer, *sums, *tile)
        outer = [loop for loop in outer if self._extent(loop) > 1] or outer[-1:]
        with attempt():
            for loop in outer[-1:]:
                sch.reverse_compute_at(stage.handle, loop)
        self._vectorize(tile)
        self.sums.append((partial, sums[0]))
        return outer

    def _follow(self, stage: Stage) -> None:
        """Give another stage the main one's vector width and threads."""
        axis, block = self._contiguous(stage)
        if axis is None:
            return
        extent = stage.loops[axis].extent
        if block:
            lanes = _largest_divisor(block, self.schedule.lanes)
            vectors = _largest_divisor(block // lanes, 8)
        else:
            lanes = min(extent, self.schedule.lanes)
            vectors = _largest_divisor(extent // lanes, 4 if stage.reduces else 1)
        outside = stage.loops[:axis] if 0 < block < extent else stage.loops
        order = sum(loop.extent > 1 for loop in outside)
        with attempt():
            outer = self._tile(stage, Schedule(axis, lanes, vectors, order=order))
            if self.schedule.parallel and stage.size >= _SMALLEST_PARALLEL_STAGE:
                self._parallel(outer)

    def _follow_inside(self, stage: Stage, loop: Any) -> bool:
        """Make, in each step of `loop`, just the part of `stage` that the step needs."""
        with attempt():
            self.sch.compute_at(stage.handle, loop, preserve_unit_loops=True)
            loops = list(self.sch.get_loops(stage.handle))[-len(stage.loops) :]
            axis, block = self._contiguous(stage)
            if block and (axis is None or self._extent(loops[axis]) % block):
                del self.layouts[stage.target]  # TVM cannot allocate a part of a block.
                axis, _ = self._contiguous(stage)
            if axis is not None and self._extent(loops[axis]) >= self.schedule.lanes:
                self._vectorize_inside(stage.handle, len(stage.loops), axis, unroll=False)
            return True
        return False

    def _contiguous(self, stage: Stage) -> tuple[int | None, int]:
        """The loop to vectorise for the sake of memory, and the size of its block if any."""
        region = stage.block.writes[0]
        if stage.reduces:
            region = max(stage.block.reads, key=lambda r: len(r.region), default=region)
        layout = self.layouts.get(region.source)
        return stage.contiguous(region, layout), layout.block if layout else 0

    def _vectorize_inside(self, handle: Any, count: int, axis: int, unroll: bool) -> None:
        """Vectorise one of the `count` loops of a stage that was moved under another's loop."""
        sch = self.sch
        loops = list(sch.get_loops(handle))[-count:]
        with attempt():
            vectors, lanes = self._split(loops.pop(axis), self.schedule.lanes)
            sch.reorder(*loops, vectors, lanes)
            self._vectorize([*loops, vectors, lanes] if unroll else [lanes])

    def _vectorize(self, loops: list[Any]) -> None:
        """Vectorise the last of some loops, and unroll the others."""
        for loop in loops[:-1]:
            self.sch.unroll(loop)
        with attempt():
            self.sch.vectorize(loops[-1])

    def _split(self, loop: Any, size: int) -> tuple[Any, Any]:
        """Split a loop. A last tile that is not full gets code of its own."""
        ragged = self._extent(loop) % size
        outer, inner = self.sch.split(loop, [None, size])
        if ragged:
            self.sch.annotate(outer, "pragma_loop_partition_hint", True)
        return outer, inner

    def _parallel(self, outer: list[Any]) -> None:
        """Share out the outermost loops, fused until there are enough tasks to balance.

        A ragged loop cannot be fused. If it has only a few tasks outside it, it is shared instead.
        """
        sch, count = self.sch, 1

        def tasks() -> int:
            return math.prod(map(self._extent, outer[:count]))

        while count < len(outer) and tasks() < _TASKS_FOR_BALANCE:
            if any(sch.get(loop).annotations for loop in outer[: count + 1]):
                if tasks() < min(_FEW_TASKS, self._extent(outer[count])):
                    outer, count = outer[count:], 1
                    continue
                break
            count += 1
        if outer:
            with attempt():
                sch.parallel(sch.fuse(*outer[:count]) if count > 1 else outer[0])

    def _extent(self, loop: Any) -> int:
        return int(self.sch.get(loop).extent)


def _takes_in_order(stage: Stage, buffer: Any, shape: list[int]) -> bool:
    """Whether `stage` has this shape and reads each element of `buffer` at its own index."""
    return (
        [loop.extent for loop in stage.loops] == shape
        and not stage.reduces
        and all(
            stage.loop_of(axis.min) == i or shape[i] == 1
            for region in stage.block.reads
            if region.source.same_as(buffer)
            for i, axis in enumerate(region.region)
        )
    )


def _largest_divisor(number: int, most: int) -> int:
    return max(size for size in range(1, most + 1) if number % size == 0)


def _transform_layout(sch: Any, buffer: Any, layout: Layout) -> None:
    def index_map(*indices: Any) -> list[Any]:
        others = list(indices)
        index = others.pop(layout.axis)
        others.insert(layout.lead, index // layout.block)
        return [*others, index % layout.block]

    for handle in sch.get_child_blocks(sch.get_sblock("root")):
        block = sch.get(handle)
        if any(region.source.same_as(buffer) for region in (*block.reads, *block.writes)):
            sch.transform_layout(handle, buffer, index_map, assume_injective_transform=True)
            return
