"""What a tiling means for a kernel on a CPU: counts and sizes, and no judgement of them.

Sizes are relative to the CPU's vectors, registers and caches, so that a model carries over.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from relay_gym.compilers.kernels.blocks import Blocks
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled.profiles import Form, Profile
from relay_gym.compilers.tuning.tiled.tilings import (
    Cpu,
    columns_in,
    packs_at_run_time,
    problem_of,
    units,
)


class Features(NamedTuple):
    """A count or a ratio is given as its log2."""

    multiplies: float
    sweeps: float
    reductions: float
    fused: float
    transposed: float
    winograd: float
    work: float
    """Vector operations, by the direct method."""
    multiplications: float
    """What the tiles do, with all overlap, over what the direct method needs."""
    rows: float
    columns: float
    """In vectors."""
    terms: float
    steps: float
    """Of the formulas, for each term."""
    filled: float
    """The share of a register that a vector takes."""
    sums: float
    few_sums: float
    """By how many a tile's sums fall short of what keeps the multipliers busy."""
    registers: float
    """The share in use, by the sums and the operands that a tile keeps."""
    spills: float
    loads: float
    """For each multiply-add."""
    tall: float
    """Rows over vectors."""
    last_tile: float
    """The share of the rows that lie in a last tile that is not full."""
    last_tile_sums: float
    overlap: float
    """The share of the columns that is done twice."""
    row_pointers: float
    """How many rows of a tile need an address of their own."""
    row_conflicts: float
    """How many rows of a tile fall in one set of the first cache."""
    left_scattered: float
    right_gathered: float
    right_strided: float
    result_scattered: float
    formula_gathers: float
    image_gathered: float
    copied: float
    """Elements that are padded or packed at each run, for each vector operation."""
    transformed: float
    """Vectors that go through Winograd's transforms, likewise."""
    halo: float
    """The share of a product that is made again for the next block of a sweep."""
    taps: float
    stride: float
    edges: float
    """Tiles in a line of a sweep."""
    run: float
    unroll: float
    body: float
    """Multiply-adds in the innermost loop."""
    pieces: float
    panel: float
    """A piece of the right operand's panel, over the first cache."""
    block: float
    """A block of the left operand, over the second cache."""
    block_tiles: float
    block_results: float
    """What a block writes for each tile of columns, over the first cache."""
    weights: float
    """What a thread reads of the right operand, over the second cache."""
    weight_traffic: float
    """Its vectors, once for each block, for each vector operation."""
    weight_density: float
    """The same, once."""
    tensors: float
    """The left operand and the result, over the second cache."""
    footprint: float
    """The program's weights, over the last cache."""
    prefetch: float
    pack: float
    threads: float
    by_columns: float
    imbalance: float
    """The largest thread's share of the tiles, over an even share."""


def vector_work(profile: Profile, cpu: Cpu) -> float:
    return profile.operations / cpu.lanes


def blocks_in(profile: Profile, tiling: Tiling, cpu: Cpu) -> Blocks:
    return Blocks.of(
        *units(profile, tiling), columns_in(profile, tiling).tiles, tiling, cpu.threads
    )


def imbalance(profile: Profile, tiling: Tiling, cpu: Cpu) -> float:
    if tiling.split == "none":
        return cpu.threads
    if profile.form == Form.ROWS:
        return math.ceil(profile.rows / cpu.threads) * cpu.threads / profile.rows
    blocks, tiles = blocks_in(profile, tiling, cpu), columns_in(profile, tiling).tiles
    batches, count = units(profile, tiling)
    sharers = math.ceil(cpu.threads / blocks.groups)
    mine = math.ceil(math.ceil(batches * blocks.in_batch / sharers) * count / blocks.in_batch)
    return mine / (batches * count) * math.ceil(tiles / blocks.groups) / tiles * cpu.threads


def features(p: Profile, tiling: Tiling, cpu: Cpu) -> Features:
    log, work = math.log2, vector_work(p, cpu)
    problem, columns = problem_of(p, tiling), columns_in(p, tiling)
    blocks, swapped = blocks_in(p, tiling, cpu), tiling.algorithm == "transposed"
    rows, lanes, terms = tiling.rows, tiling.lanes, max(problem.terms, 1)
    sums, all_vectors = rows * tiling.vectors, columns.tiles * columns.vectors
    along = p.width if p.form == Form.SWEEP else problem.rows
    rest = along % rows
    block_rows, halo = blocks.height * rows, 1.0
    if p.sweeps:
        stride = p.later_stride or 1
        lines = min((blocks.height - 1) * stride + math.isqrt(p.later_taps or 1), p.height)
        block_rows, halo = lines * p.width, max(lines / (blocks.height * stride), 1)
    right = problem.batch * problem.products * terms * all_vectors
    mine = 4 * right * lanes / blocks.groups
    unpacked = packs_at_run_time(p, tiling) and not tiling.pack
    right_run = (p.left_line if p.left_row_step == 1 else 1) if swapped else p.right_run
    row_step = 0 if tiling.winograd else terms if swapped else p.left_row_step
    own_addresses = not swapped and not tiling.winograd and 0 < p.left_line < p.rows
    copied = p.left_size * (p.staged and not tiling.winograd) + right * lanes * tiling.pack
    transformed = problem.rows * problem.products * (blocks.groups * terms / lanes + all_vectors)

    def scattered(run: int) -> bool:
        return lanes > 1 and run < problem.columns and run % lanes > 0

    return Features(
        multiplies=p.multiplies,
        sweeps=p.sweeps,
        reductions=p.reductions,
        fused=p.form > Form.PRODUCT,
        transposed=swapped,
        winograd=tiling.winograd / 2,
        work=log(work),
        multiplications=log(
            right
            * problem.rows
            * halo
            * cpu.lanes
            / (p.batch * p.rows * p.columns * max(p.terms, 1))
        ),
        rows=log(problem.rows),
        columns=log(problem.columns / cpu.lanes),
        terms=log(terms),
        steps=log((p.steps + 1) / terms),
        filled=lanes / cpu.lanes,
        sums=log(min(sums, 12)),
        few_sums=max(8 - sums, 0) / 2,
        registers=tiling.registers / cpu.registers,
        spills=max(tiling.registers - cpu.registers, 0),
        loads=(rows + tiling.vectors) / sums,
        tall=log(rows / tiling.vectors),
        last_tile=rest / along,
        last_tile_sums=log(min((rest or rows) * tiling.vectors, 12)),
        overlap=all_vectors * lanes / problem.columns - 1,
        row_pointers=rows / 4 if own_addresses and p.left_line % rows else 0,
        row_conflicts=log(math.ceil(rows * math.gcd(row_step, 1024) / 1024)) if row_step else 0,
        left_scattered=(p.right_step if swapped else 0 if tiling.winograd else p.left_step) > 1,
        right_gathered=packs_at_run_time(p, tiling) and scattered(right_run),
        right_strided=unpacked * log(1 + (p.left_step if swapped else p.right_step) / 16),
        result_scattered=scattered(p.result_run_down if swapped else p.result_run),
        formula_gathers=p.gathers_down if swapped else p.gathers,
        image_gathered=(p.form == Form.SWEEP or tiling.winograd > 0) and p.channel_run < 4,
        copied=log(copied / work + 2**-8),
        transformed=log(transformed / work) if tiling.winograd else -8,
        halo=halo - 1,
        taps=log(p.later_taps or p.taps or 1),
        stride=p.later_stride or p.stride,
        edges=log(math.ceil(p.width / (p.later_stride or 1) / rows)) if p.sweeps else 0,
        run=log(math.gcd(problem.run, terms // tiling.pieces) or 1),
        unroll=log(tiling.unroll),
        body=log(tiling.unroll * sums),
        pieces=log(tiling.pieces),
        panel=log(4 * terms / tiling.pieces * columns.width / 1024 / cpu.first_cache),
        block=log(
            4
            * block_rows
            * problem.products
            * terms
            / (1 if tiling.winograd else p.taps or 1)
            / 1024
            / cpu.second_cache
        ),
        block_tiles=log(block_rows / rows),
        block_results=log(
            4 * block_rows * problem.products * columns.width / 1024 / cpu.first_cache
        ),
        weights=log(mine / 1024 / cpu.second_cache),
        weight_traffic=log(right * blocks.in_batch / work),
        weight_density=log(right / work),
        tensors=log((p.left_size + p.batch * p.rows * p.columns) / 256 / cpu.second_cache),
        footprint=log(max(p.footprint / cpu.last_cache, 2**-8)),
        prefetch=tiling.prefetch,
        pack=tiling.pack,
        threads=log(cpu.threads) * (tiling.split != "none"),
        by_columns=blocks.groups > 1,
        imbalance=log(imbalance(p, tiling, cpu)),
    )
