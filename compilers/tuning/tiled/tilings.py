"""The decisions that make a `Tiling`. They see a kernel's profile, and the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from relay_gym.compilers.backends.plans import Machine
from relay_gym.compilers.kernels.panels import Columns
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.decisions import Decision, Decisions
from relay_gym.compilers.tuning.tiled.profiles import Form, Profile

_MOST_UNROLLED = 112
"""Multiply-adds in the innermost loop. More take LLVM long, and gain nothing."""
_SHORTEST_PIECE = 96
_FEWEST_WINOGRAD_CHANNELS = 4


class Cpu(NamedTuple):
    """What is known of the machine."""

    lanes: int
    """How many float32 numbers fill a vector register."""
    registers: int
    threads: int
    first_cache: int = 32
    second_cache: int = 512
    last_cache: int = 32768
    """Kilobytes."""


@functools.cache
def cpu_of(machine: Machine) -> Cpu:
    """The caches are this machine's, where Linux tells them."""
    cpu = Cpu(machine.vector_bytes // 4, machine.registers, machine.threads)
    caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index[023]/size")
    sizes = [int(path.read_text().strip().removesuffix("K")) for path in sorted(caches)]
    return Cpu(*cpu[:3], *sizes) if all(sizes) else cpu


class Problem(NamedTuple):
    """The matrices that an algorithm really multiplies."""

    batch: int
    rows: int
    columns: int
    terms: int
    run: int
    """How many terms the innermost loop can take."""
    products: int = 1
    """How many such products there are for each row and column."""


def problem_of(profile: Profile, tiling: Tiling) -> Problem:
    p = profile
    if side := tiling.winograd:
        rows = p.images * math.ceil(p.height / side) * math.ceil(p.width / side)
        return Problem(1, rows, p.columns, p.terms // 9, p.terms // 9, (side + 2) ** 2)
    if tiling.algorithm == "transposed":
        return Problem(p.batch, p.columns, p.rows, p.terms, p.left_run)
    return Problem(p.batch, p.rows, p.columns, p.terms, p.left_run)


def units(profile: Profile, tiling: Tiling) -> tuple[int, int]:
    """The batches, and what the blocks of each are made of: tiles of rows, or a sweep's lines."""
    if profile.sweeps:
        return profile.images, profile.later_size or profile.height
    problem = problem_of(profile, tiling)
    return problem.batch, math.ceil(problem.rows / tiling.rows)


def columns_in(profile: Profile, tiling: Tiling) -> Columns:
    return Columns.of(problem_of(profile, tiling).columns, tiling.lanes, tiling.vectors)


def packs_at_run_time(profile: Profile, tiling: Tiling) -> bool:
    """Whether the right operand is one that `pack` is about."""
    has_right = profile.form != Form.ROWS
    return has_right and (not profile.right_constant or tiling.algorithm == "transposed")


def _algorithm(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[str]:
    yield "direct"
    if p.form == Form.PRODUCT and p.rows >= 4:
        yield "transposed"
    if p.winograd and p.terms >= 9 * _FEWEST_WINOGRAD_CHANNELS:
        yield from ("winograd2", "winograd4")


def _lanes(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    columns = problem_of(p, tiling).columns
    return sorted({Columns.of(columns, lanes).lanes for lanes in (cpu.lanes // 2, cpu.lanes)})


def _vectors(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    columns = columns_in(p, tiling)
    if p.form == Form.ROWS:
        return [n for n in (1, 2, 4) if n * columns.lanes <= columns.extent]
    return range(1, min(columns.all_vectors, 8) + 1)


def _rows(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    extent = {Form.ROWS: 1, Form.SWEEP: p.width}.get(Form(p.form), problem_of(p, tiling).rows)
    return range(1, min(extent, 16, cpu.registers // tiling.vectors) + 1)


def _split(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[str]:
    yield "none"
    if cpu.threads > 1:
        yield "rows"
        if (
            p.form in (Form.SWEEP, Form.PRODUCT, Form.PRODUCT_SWEEP)
            and columns_in(p, tiling).tiles > 1
        ):
            yield from ["columns"] + ["both"] * (cpu.threads >= 4)


def _block(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    count = units(p, tiling)[1] if p.form != Form.ROWS else 0
    sizes = [size for size in TILINGS.table["block"].values if size < max(count, 1)]
    if p.form == Form.MASKED_ATTENTION:  # A block skips only what is hidden in all of its rows.
        return [size for size in sizes if 0 < size <= max(count / 6, 2)] or sizes
    return sizes


def _pieces(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    terms = problem_of(p, tiling).terms if p.multiplies else 0
    more = TILINGS.table["pieces"].values[1:]
    return [1, *(n for n in more if terms % n == 0 and terms >= n * _SHORTEST_PIECE)]


def _unroll(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    problem = problem_of(p, tiling)
    run = math.gcd(problem.run, problem.terms // tiling.pieces) if p.multiplies else 1
    most = max(_MOST_UNROLLED // (tiling.rows * tiling.vectors), 1)
    return [n for n in TILINGS.table["unroll"].values if run % n == 0 and n <= most]


def _pack(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[bool]:
    return [False, True] if packs_at_run_time(p, tiling) else [False]


def _prefetch(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[bool]:
    return [False, True] if p.multiplies and not packs_at_run_time(p, tiling) else [False]


TILINGS = Decisions(
    Tiling,
    algorithm=Decision(("direct", "transposed", "winograd2", "winograd4"), _algorithm),
    lanes=Decision((1, 2, 4, 8, 16), _lanes),
    vectors=Decision(range(1, 9), _vectors),
    rows=Decision(range(1, 17), _rows),
    split=Decision(("none", "rows", "columns", "both"), _split),
    block=Decision((0, 1, 2, 4, 8, 16, 32), _block),
    pieces=Decision((1, 2, 3, 4, 6, 8, 12), _pieces),
    unroll=Decision((1, 2, 3, 4, 7, 8), _unroll),
    prefetch=Decision((False, True), _prefetch),
    pack=Decision((False, True), _pack),
)
