"""The decisions that make a `Schedule` of one of TVM's kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable

from relay_gym.compilers.backends.plans import Kernel, Machine, Schedule
from relay_gym.compilers.tuning.decisions import Decision, Decisions

MAX_LOOPS = 10
MAX_TILE = 32
"""The most vectors in a tile, and below the most statements that unrolling makes. Larger bodies
take LLVM long, and no CPU has the registers for them."""
MAX_UNROLLED = 256


def vector_axes(kernel: Kernel) -> list[int]:
    return [i for i, loop in enumerate(kernel.loops[:MAX_LOOPS]) if loop.extent > 1]


def _extent(kernel: Kernel, schedule: Schedule) -> int:
    return kernel.loops[schedule.vector_axis].extent


def _across_terms(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether the vectors lie along a reduction loop."""
    return kernel.loops[schedule.vector_axis].reduces


def _tiles_a_sum(kernel: Kernel, schedule: Schedule) -> bool:
    return kernel.reduction > 1 and not _across_terms(kernel, schedule)


def other_axes(kernel: Kernel, schedule: Schedule) -> list[int]:
    """The loops that make the result's other axes."""
    axes = vector_axes(kernel)
    return [i for i in axes if i != schedule.vector_axis and not kernel.loops[i].reduces]


def _lanes(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[int]:
    """A whole register, half of one, a divisor of the loop between those, or no vector at all."""
    full, extent = machine.lanes(kernel), _extent(kernel, schedule)
    sizes = {1, full // 2, full, *(n for n in range(full // 2 + 1, full) if extent % n == 0)}
    return sorted({min(max(size, 1), extent) for size in sizes})


def _sizes(extent: int, most: int, ragged: Iterable[int]) -> list[int]:
    """The divisors of `extent` up to `most`, and some sizes that leave a shorter last tile."""
    return [n for n in range(1, min(extent, most) + 1) if extent % n == 0 or n in ragged]


def _vectors(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[int]:
    return _sizes(_extent(kernel, schedule) // schedule.lanes, 8, (2, 3, 4))


def _pack(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[str]:
    sources = {read.source for read in kernel.reads if schedule.vector_axis in read.whole}
    yield "nothing"
    if _tiles_a_sum(kernel, schedule):
        yield from ["weights"] * ("weight" in sources) + ["everything"] * bool(sources - {"weight"})


def _row_axis(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[int | None]:
    return [None, *other_axes(kernel, schedule)]


def _rows(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[int]:
    if schedule.row_axis is None:
        return [1]
    most = min(16, MAX_TILE // schedule.vectors)
    return _sizes(kernel.loops[schedule.row_axis].extent, most, (2, 3, 4, 5, 6, 8, 12))[1:]


def _cache_write(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[bool]:
    return [False, True] if _tiles_a_sum(kernel, schedule) else [False]


def _order(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[int]:
    if _across_terms(kernel, schedule) or schedule.width == _extent(kernel, schedule):
        return [0]
    return range(len(other_axes(kernel, schedule)) + 1)


def _padding(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[str]:
    staged = any(read.source == "stage" for read in kernel.reads)
    yield "separate"
    if staged and schedule.pack != "everything":
        yield "inline"
    if (staged or schedule.pack == "everything") and _tiles_a_sum(kernel, schedule):
        yield "outer"


def _depth(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[int]:
    first = next((loop.extent for loop in kernel.loops if loop.reduces), 1)
    sizes = (4, 8, 16, 32) if _tiles_a_sum(kernel, schedule) else ()
    return [1, *(size for size in sizes if first % size == 0 and first > size)]


def unrolled(kernel: Kernel, schedule: Schedule) -> int:
    """How many statements the innermost loops become."""
    extents = [loop.extent for loop in kernel.loops if loop.reduces]
    if schedule.depth > 1:
        extents = [extents[0] // schedule.depth, *extents[1:], schedule.depth]
    inner = [extent for extent in reversed(extents) if extent > 1][: schedule.unroll]
    return schedule.rows * schedule.vectors * math.prod(inner)


def _unroll(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[int]:
    counts = range(3 if _tiles_a_sum(kernel, schedule) else 1)
    sizes = [unrolled(kernel, schedule._replace(unroll=count)) for count in counts]
    return sorted({sizes.index(size) for size in sizes if size <= MAX_UNROLLED})


def _parallel(kernel: Kernel, schedule: Schedule, machine: Machine) -> Iterable[bool]:
    return [False, True] if machine.threads > 1 else [False]


SCHEDULES = Decisions(
    Schedule,
    vector_axis=Decision(range(MAX_LOOPS), lambda kernel, *_: vector_axes(kernel)),
    lanes=Decision(range(1, 17), _lanes),
    vectors=Decision(range(1, 9), _vectors),
    pack=Decision(("nothing", "weights", "everything"), _pack),
    row_axis=Decision((None, *range(MAX_LOOPS)), _row_axis),
    rows=Decision(range(1, 17), _rows),
    cache_write=Decision((False, True), _cache_write),
    order=Decision(range(MAX_LOOPS), _order),
    padding=Decision(("separate", "inline", "outer"), _padding),
    depth=Decision((1, 4, 8, 16, 32), _depth),
    unroll=Decision(range(3), _unroll),
    parallel=Decision((False, True), _parallel),
)
