"""Rules of thumb for a tiling, from a rough count of cycles. Nothing is measured."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled.features import Features, features, imbalance, vector_work
from relay_gym.compilers.tuning.tiled.profiles import Form, Profile
from relay_gym.compilers.tuning.tiled.tilings import (
    TILINGS,
    Cpu,
    columns_in,
    packs_at_run_time,
    problem_of,
)

_TILE = Tiling._fields.index("rows") + 1
_LINE = 16
_SHORT_SUM = 32
_LAUNCH = 6000
"""Cycles to wake the threads and wait for them."""


class _Cycles:
    """What each thing costs."""

    latency = 4.8  # the least for a term of a tile, since a multiply-add waits for the last one
    load = 0.45
    term = 0.6
    tile = 24.0
    store = 1.0
    scatter = 1.6  # for each element
    gather = 1.2
    copy = 0.3
    transform = 1.0  # for each vector of Winograd's method
    transform_by_side = 0.25
    cold_byte = 0.14
    warm_byte = 0.06


class _Shares:
    """How much longer the sums take."""

    spills = 0.5
    row_pointer = 0.2
    short_loop = 0.05
    wide_tile = 0.025
    part_of_a_line = 0.2
    sweep_of_part_of_a_line = 0.5
    large_tile = 0.005  # for each vector of it, where the sum is short
    wide_sweep = 0.04
    transposed = 0.05
    not_hidden = 0.25  # of the lesser of arithmetic and waiting for weights


@functools.lru_cache(maxsize=4096)
def by_rules(profile: Profile, cpu: Cpu, values: tuple[Any, ...] = ()) -> Tiling:
    """The tiling that starts with `values`: the tile with the fewest cycles, and then the rules."""
    if values and (best := by_rules(profile, cpu))[: len(values)] == values:
        return best
    tiles, fewest = list(_tiles(profile, cpu, values)), (math.inf, 0)
    for least, i in sorted((_bare_sums(profile, Tiling(*t)), i) for i, t in enumerate(tiles)):
        if least <= fewest[0]:
            fewest = min(fewest, (cycles(profile, Tiling(*tiles[i]), cpu), i))
    return finished(profile, cpu, tiles[fewest[1]])


def finished(profile: Profile, cpu: Cpu, tile: Sequence[Any]) -> Tiling:
    def choose(values: tuple[Any, ...], offered: list[Any]) -> Any:
        cost = _COSTS[Tiling._fields[len(values)]]
        return min(offered, key=lambda value: cost(profile, Tiling(*(*values, value)), cpu))

    return TILINGS.completed(profile, tile, cpu, choose)


def ranked_tiles(profile: Profile, cpu: Cpu) -> list[tuple[Any, ...]]:
    """The first fields of all tilings, the most promising first."""
    return sorted(_tiles(profile, cpu, ()), key=lambda t: cycles(profile, Tiling(*t), cpu))


def _tiles(profile: Profile, cpu: Cpu, values: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if len(values) >= _TILE:
        yield values
        return
    for value in TILINGS.options(profile, values, cpu):
        yield from _tiles(profile, cpu, (*values, value))


def cycles(p: Profile, tiling: Tiling, cpu: Cpu, known: Features | None = None) -> float:
    """Of one thread that does it all. It depends only on the algorithm and the tile.

    A ranker gives the `known` features, with which it was fitted.
    """
    problem, columns = problem_of(p, tiling), columns_in(p, tiling)
    f, lanes, vectors = known or _in_lines(p, tiling, cpu), tiling.lanes, tiling.vectors
    results = p.batch * p.rows * p.columns / lanes * (1 + f.overlap)
    scattered = f.result_scattered + f.formula_gathers
    total = results * (p.steps / 2 + 1 + _Cycles.scatter * lanes * scattered)
    if p.form == Form.ROWS:
        return total * (1 + 0.3 * p.reductions / vectors) * (1 + 0.01 * abs(vectors - 2))
    sums = _bare_sums(p, tiling, bool(f.image_gathered))
    sums *= 1 + _Shares.spills * bool(f.spills) + _Shares.row_pointer * max(f.row_pointers - 1.5, 0)
    if f.registers > 0.9:  # LLVM unrolls a short loop, and then has no register to spare.
        sums *= (
            1
            + _Shares.short_loop * (f.run < 4 or p.sweeps)
            + _Shares.wide_tile * (vectors > tiling.rows)
        )
    sums *= 1 + _Shares.large_tile * tiling.rows * vectors * _SHORT_SUM / (
        problem.terms + _SHORT_SUM
    )
    if p.form == Form.SWEEP:  # A wide tile reads many blocks of channels, and a low one more edges.
        sums *= 1 + _Shares.wide_sweep * vectors * (1 + 3 * (columns.width > p.channel_run))
    if columns.width < min(_LINE, problem.columns):
        sums *= 1 + _Shares.part_of_a_line + _Shares.sweep_of_part_of_a_line * p.sweeps
    total += sums * (1 + _Shares.transposed * f.transposed)
    work = vector_work(p, cpu)
    if tiling.winograd:
        gathered = problem.rows * problem.products * problem.terms * f.image_gathered
        total += (
            _Cycles.transform + _Cycles.transform_by_side * tiling.winograd
        ) * work * 2**f.transformed + _Cycles.gather * gathered
    right = work * 2**f.weight_density * lanes
    if packs_at_run_time(p, tiling):
        total += right * (
            _Cycles.gather if f.right_gathered else _Cycles.copy * (problem.rows > tiling.rows)
        )
    memory = (
        4 * right * (_Cycles.cold_byte if _is_cold(p, cpu) else _Cycles.warm_byte * (f.weights > 0))
    )
    return max(total, memory) + _Shares.not_hidden * min(total, memory)


def _in_lines(p: Profile, tiling: Tiling, cpu: Cpu) -> Features:
    """The features, given that vectors of pixels stay within their lines as in `Columns.line`."""
    f, line = features(p, tiling, cpu), math.gcd(p.left_line, p.result_run_down)
    if not f.transposed:
        return f
    columns = columns_in(p, tiling)._replace(line=line * (line > tiling.lanes))
    whole = min(columns.extent, tiling.lanes)
    return f._replace(
        overlap=columns.tiles * columns.width / columns.extent - 1,
        result_scattered=p.result_run_down < whole,
        right_gathered=(p.left_line if p.left_row_step == 1 else 1) < whole,
    )


def _bare_sums(p: Profile, tiling: Tiling, is_gathered: bool = False) -> float:
    """The cycles of the tiles if nothing hinders them. The whole kernel takes no fewer."""
    problem, vectors = problem_of(p, tiling), tiling.vectors

    def tile(rows: int) -> float:
        sums, loads = rows * vectors, rows + vectors
        if p.form == Form.SWEEP:
            loads = sums * (tiling.lanes if is_gathered else 1)
        step = max(sums / 2, loads / 2, _Cycles.latency) + _Cycles.load * loads + _Cycles.term
        return (problem.terms * step + _Cycles.tile + _Cycles.store * sums) * bool(rows)

    if p.form == Form.ROWS:
        return 0
    along = p.width if p.form == Form.SWEEP else problem.rows
    whole, rest = divmod(along, tiling.rows)
    lines = problem.batch * problem.products * columns_in(p, tiling).tiles * problem.rows / along
    return lines * (whole * tile(tiling.rows) + tile(rest))


def _is_cold(p: Profile, cpu: Cpu) -> bool:
    """Whether the weights come from memory at each run."""
    return p.footprint > cpu.last_cache / 4


def _split(p: Profile, tiling: Tiling, cpu: Cpu) -> float:
    """Share out the larger operand, so that each thread reads only its part of it."""
    problem, alone = problem_of(p, tiling), cycles(p, tiling, cpu)
    if tiling.split == "none":
        return alone
    by_columns = problem.columns > problem.rows and p.multiplies
    against = (tiling.split == "rows") == by_columns
    return alone * imbalance(p, tiling, cpu) / cpu.threads * (1 + 0.06 * against) + _LAUNCH


def _block(p: Profile, tiling: Tiling, cpu: Cpu) -> float:
    """The largest block that leaves room in the second cache."""
    f = features(p, tiling, cpu)
    if p.form == Form.PRODUCT_SWEEP:
        return f.halo + 0.02 * max(f.block_results - 1, 0) + 0.02 * max(f.block + 1, 0)
    if p.form == Form.SWEEP:
        return tiling.block != (1 if p.channel_run >= p.columns else 0)
    if f.weights > 0:  # Each block reads them anew, which is worse than one that does not fit.
        return min(abs(f.block + 1), 1.5) + 0.3 * max(6 - f.block_tiles, 0)
    written = 4 * 2**f.block_tiles * tiling.rows * problem_of(p, tiling).columns / 1024
    return abs(f.block + 2.5) + 2 * max(math.log2(2 * written / cpu.second_cache), 0)


def _pack(p: Profile, tiling: Tiling, cpu: Cpu) -> float:
    """If a panel is used often. The windows of an image are near each other as they are."""
    return tiling.pack != (problem_of(p, tiling).rows > (4 if p.taps > 1 else 2) * tiling.rows)


_COSTS: dict[str, Callable[[Profile, Tiling, Cpu], float]] = {
    "split": _split,
    "block": _block,
    "pieces": lambda p, tiling, cpu: (
        max(features(p, tiling, cpu).panel - 3, 0) + 0.1 * tiling.pieces
    ),
    "unroll": lambda p, tiling, cpu: abs(tiling.unroll - 2.1) if tiling.unroll in (1, 2) else 9,
    "prefetch": lambda p, tiling, cpu: (
        tiling.prefetch != (_is_cold(p, cpu) and features(p, tiling, cpu).weights > -2)
    ),
    "pack": _pack,
}
