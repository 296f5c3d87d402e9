"""The tilings of a kernel, as a sequence of small decisions.

Each decision is a field of `Tiling`. Its options depend on the kernel's profile and on the fields
before it, and every option can be completed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.kernels.panels import Columns
from relay_gym.compilers.kernels.stages import Tiling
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
    return [size for size in DECISIONS["block"].values if size < max(count, 1)]


def _pieces(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    terms = problem_of(p, tiling).terms if p.multiplies else 0
    more = DECISIONS["pieces"].values[1:]
    return [1, *(n for n in more if terms % n == 0 and terms >= n * _SHORTEST_PIECE)]


def _unroll(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[int]:
    problem = problem_of(p, tiling)
    run = math.gcd(problem.run, problem.terms // tiling.pieces) if p.multiplies else 1
    most = max(_MOST_UNROLLED // (tiling.rows * tiling.vectors), 1)
    return [n for n in DECISIONS["unroll"].values if run % n == 0 and n <= most]


def _pack(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[bool]:
    return [False, True] if packs_at_run_time(p, tiling) else [False]


def _prefetch(p: Profile, tiling: Tiling, cpu: Cpu) -> Iterable[bool]:
    return [False, True] if p.multiplies and not packs_at_run_time(p, tiling) else [False]


class Decision(NamedTuple):
    values: Sequence[Any]
    """All that it can ever take: each is an action."""
    options: Callable[[Profile, Tiling, Cpu], Iterable[Any]]


DECISIONS: dict[str, Decision] = {
    "algorithm": Decision(("direct", "transposed", "winograd2", "winograd4"), _algorithm),
    "lanes": Decision((1, 2, 4, 8, 16), _lanes),
    "vectors": Decision(range(1, 9), _vectors),
    "rows": Decision(range(1, 17), _rows),
    "split": Decision(("none", "rows", "columns", "both"), _split),
    "block": Decision((0, 1, 2, 4, 8, 16, 32), _block),
    "pieces": Decision((1, 2, 3, 4, 6, 8, 12), _pieces),
    "unroll": Decision((1, 2, 3, 4, 7, 8), _unroll),
    "prefetch": Decision((False, True), _prefetch),
    "pack": Decision((False, True), _pack),
}


def options(profile: Profile, values: Sequence[Any], cpu: Cpu) -> list[Any]:
    """The options of the decision that follows `values`, the first fields of a tiling."""
    decision = DECISIONS[Tiling._fields[len(values)]]
    return list(decision.options(profile, Tiling(*values), cpu))


def completed(
    profile: Profile,
    values: Sequence[Any],
    cpu: Cpu,
    choose: Callable[[tuple[Any, ...], list[Any]], Any] = lambda values, options: options[0],
) -> Tiling:
    """`choose` takes the fields so far and the options, where there are several."""
    values = tuple(values)
    while len(values) < len(Tiling._fields):
        offered = options(profile, values, cpu)
        values += (choose(values, offered) if len(offered) > 1 else offered[0],)
    return Tiling(*values)


def random_tiling(profile: Profile, cpu: Cpu, rng: np.random.Generator) -> Tiling:
    return completed(profile, (), cpu, lambda _, offered: offered[rng.integers(len(offered))])


def is_tiling_of(profile: Profile, tiling: Tiling, cpu: Cpu) -> bool:
    return all(value in options(profile, tiling[:i], cpu) for i, value in enumerate(tiling))
