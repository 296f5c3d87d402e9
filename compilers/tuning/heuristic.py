"""Rules of thumb: a score for each option, from a rough count of cycles. Nothing is measured.

A score is a logit. The search tries high scores first, a dense reward completes a half-made
schedule with them, and the observation shows them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from relay_gym.compilers.backends.plans import CHANNELS_LAST, Access, Kernel, Machine, Schedule
from relay_gym.compilers.tuning.schedules import SCHEDULES, other_axes, unrolled

_TILE_DECISIONS = Schedule._fields.index("rows") + 1
_SHARPNESS = 5.0
"""The logit that a tile loses for taking e times as long."""

_FMA_LATENCY = 4
_PER_CYCLE = 2
"""Both multiply-adds and loads."""

_USEFUL_PASSES = (
    "FoldBatchnormToConv2D",
    "DecomposeOpsForInference",
    "SimplifyInference",
    "FoldConstant",
    "FoldScaleAxis",
    "SimplifyExpr",
    "EliminateCommonSubexpr",
    "RemoveRedundantReshape",
    "AlterOpLayout",
    "FastMathTransform",
    "FastMath",
    "FuseOps",
)
"""Of both back ends, in the order in which to run them."""


def for_pass(name: str, effect: bool | str) -> float:
    """The score of a pass, where ending the passes scores 0."""
    if effect is not True:
        return -10.0
    return (
        2.0 * (len(_USEFUL_PASSES) - _USEFUL_PASSES.index(name)) if name in _USEFUL_PASSES else -2.0
    )


def for_channels(size: int, machine: Machine) -> float:
    """The score of a channel block, where none scores 0. Two float32 registers are best."""
    return (
        1.5 if size == CHANNELS_LAST else 3 - abs(math.log2(size / (0.45 * machine.vector_bytes)))
    )


def scores(kernel: Kernel, values: Sequence[Any], machine: Machine) -> list[float]:
    """A score for each option of the decision that follows `values`."""
    choices = SCHEDULES.options(kernel, values, machine)
    if len(values) < _TILE_DECISIONS:
        cycles = _fewest_cycles(kernel, machine)
        return [-_SHARPNESS * math.log(cycles[*values, choice]) for choice in choices]
    rule = _RULES[Schedule._fields[len(values)]]
    return [rule(kernel, Schedule(*[*values, choice])) for choice in choices]


def complete(kernel: Kernel, values: Sequence[Any], machine: Machine) -> Schedule:
    """The schedule that starts with `values` and then always takes the best score."""

    def best(values: Sequence[Any], offered: list[Any]) -> Any:
        ranks = scores(kernel, values, machine)
        return offered[ranks.index(max(ranks))]

    return SCHEDULES.completed(kernel, values, machine, best)


def regret(kernel: Kernel, schedule: Schedule, machine: Machine) -> float:
    """By how many logits the choices of a schedule fall short of the best ones, together."""
    total = 0.0
    for i, value in enumerate(schedule):
        ranks = scores(kernel, schedule[:i], machine)
        total += max(ranks) - ranks[SCHEDULES.options(kernel, schedule[:i], machine).index(value)]
    return total


def gathers(access: Access, schedule: Schedule) -> bool:
    """Whether a vector of this tensor has to be collected one element at a time."""
    axis = schedule.vector_axis
    return axis in access.loops and access.contiguous != axis and not _packed(access, schedule)


def loads(kernel: Kernel, schedule: Schedule) -> float:
    """How many loads one step of a tile takes."""
    return sum(
        (schedule.rows if schedule.row_axis in read.loops else 1)
        * (schedule.vectors if schedule.vector_axis in read.loops else 1)
        * (1.5 * schedule.lanes if gathers(read, schedule) else 1)
        for read in kernel.reads
    )


def registers(schedule: Schedule) -> int:
    """The vector registers for a tile's sums and for the operands that it keeps."""
    return schedule.rows * schedule.vectors + (schedule.vectors if schedule.rows > 1 else 0) + 1


def _packed(access: Access, schedule: Schedule) -> bool:
    wanted = ("weights", "everything") if access.source == "weight" else ("everything",)
    return schedule.pack in wanted and schedule.vector_axis in access.whole


@functools.lru_cache(maxsize=256)
def _fewest_cycles(kernel: Kernel, machine: Machine) -> dict[tuple[Any, ...], float]:
    """For each start of a tile, the cycles of its best completion."""
    fewest = {}

    def explore(values: tuple[Any, ...]) -> float:
        if len(values) == _TILE_DECISIONS:
            fewest[values] = _cycles(kernel, Schedule(*values), machine)
        else:
            offered = SCHEDULES.options(kernel, values, machine)
            fewest[values] = min(explore((*values, value)) for value in offered)
        return fewest[values]

    explore(())
    return fewest


def _cycles(kernel: Kernel, schedule: Schedule, machine: Machine) -> float:
    axis = kernel.loops[schedule.vector_axis]
    sums, fetched = schedule.rows * schedule.vectors, loads(kernel, schedule)
    waiting = _FMA_LATENCY if kernel.reduction > 16 else 0
    step = max(sums / _PER_CYCLE, fetched / _PER_CYCLE, waiting) + 0.2 * fetched + 0.5
    whole = kernel._replace(reads=tuple(r for r in kernel.reads if schedule.vector_axis in r.loops))
    step += 0.3 * loads(whole, schedule)  # Whole vectors soon outgrow the first cache.
    step -= 0.01 * (schedule.row_axis or 0)  # Later axes lie closer in memory.
    if registers(schedule) > machine.registers:
        step *= 1.8
    elif registers(schedule) > 0.75 * machine.registers:
        step *= 1.25  # LLVM often spills such a tile, once it has unrolled the loops around it.
    if schedule.lanes.bit_count() > 1:
        step *= 2  # LLVM loads and stores such a vector in pieces.
    scattered = 2 if axis.reduces else gathers(kernel.write, schedule)
    tile = 2 + sums * max(scattered * schedule.lanes, 1)
    extents = [loop.extent for loop in kernel.loops]
    counts = [float(extent) for extent in extents]
    counts[schedule.vector_axis] = _tiles(
        axis.extent - axis.extent % schedule.lanes, schedule.width
    )
    counts[schedule.vector_axis] += axis.extent % schedule.lanes / schedule.vectors / 2
    if schedule.row_axis is not None:
        counts[schedule.row_axis] = _tiles(extents[schedule.row_axis], schedule.rows)
    tiles = math.prod(n for n, loop in zip(counts, kernel.loops, strict=True) if not loop.reduces)
    total = math.prod(counts) * step + tiles * tile
    for read in kernel.reads:
        if _packed(read, schedule) and read.source != "weight":
            total += read.size * (0.3 if read.contiguous == schedule.vector_axis else 2.0)
        elif (
            kernel.reduction >= 128
            and not _packed(read, schedule)
            and _jumps(kernel, read, schedule)
        ):
            total *= 1.15
    return total


def _jumps(kernel: Kernel, read: Access, schedule: Schedule) -> bool:
    """Whether each term of a sum lies far from the last, in a matrix or a weight."""
    along_terms = read.contiguous is None or kernel.loops[read.contiguous].reduces
    return not (along_terms or read.block) and (
        read.source == "weight" or read.contiguous == schedule.vector_axis
    )


def _tiles(extent: int, size: int) -> float:
    """A last tile that is not full costs more than its share."""
    whole, rest = divmod(extent, size)
    return whole + (0.5 + 0.5 * rest / size if rest else 0)


def _order(kernel: Kernel, schedule: Schedule) -> float:
    """Pass over the largest tensor only once, and in the order of its memory."""
    largest = max((*kernel.reads, kernel.write), key=lambda access: access.size)
    axis, others = schedule.vector_axis, other_axes(kernel, schedule)
    if axis not in largest.loops:
        wanted = max(len(others) - 1, 1)
    elif largest.block == kernel.loops[axis].extent:
        wanted = len(others)
    else:
        wanted = sum(i < axis and i in largest.loops for i in others)
    return -0.7 * abs(schedule.order - wanted)


def _padding(kernel: Kernel, schedule: Schedule) -> float:
    """Inline a mere copy. Keep padding for a small window in the cache, or do without it."""
    fed = [
        r
        for r in kernel.reads
        if r.source == "stage" or (r.source == "tensor" and _packed(r, schedule))
    ]
    if schedule.padding == "inline":
        whole_vectors = all(read.block for read in fed) and kernel.reduction < 32
        return 1.0 if whole_vectors or not kernel.padded else -3.0
    if schedule.padding == "outer":
        loops = other_axes(kernel, schedule)
        if schedule.width < kernel.loops[schedule.vector_axis].extent:
            loops.insert(schedule.order, schedule.vector_axis)
        made_once = loops and all(loops[0] in read.whole for read in fed)
        return 0.5 if made_once else -1.5
    return 0.0


def _depth(kernel: Kernel, schedule: Schedule) -> float:
    first = next((i for i, loop in enumerate(kernel.loops) if loop.reduces), None)
    blocks = [read.block for read in kernel.reads if read.block and read.contiguous == first]
    return 0.5 if schedule.depth in blocks else 0.0 if schedule.depth == 1 else -1.5


def _unroll(kernel: Kernel, schedule: Schedule) -> float:
    whole = unrolled(kernel, schedule) == schedule.rows * schedule.vectors * kernel.reduction
    return 1.0 if whole else -0.5 * schedule.unroll


_RULES: dict[str, Callable[[Kernel, Schedule], float]] = {
    "cache_write": lambda kernel, schedule: 3.0 * schedule.cache_write,
    "order": _order,
    "padding": _padding,
    "depth": _depth,
    "unroll": _unroll,
    "parallel": lambda kernel, schedule: (
        schedule.parallel * math.log(kernel.operations / 5e4 + 0.1)
    ),
}
