"""How a kernel's tiles are gathered into blocks for the caches, and shared among threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from relay_gym.compilers.kernels.stages import Tiling


class Blocks(NamedTuple):
    """A task is one group of columns, one batch, and one block of rows. Blocks are near equal."""

    groups: int
    batches: int
    in_batch: int
    height: int
    """The tiles of rows in the largest block."""

    @staticmethod
    def of(batches: int, row_tiles: int, column_tiles: int, tiling: Tiling, threads: int) -> Blocks:
        threads = 1 if tiling.split == "none" else threads
        both = max(n for n in range(1, math.isqrt(threads) + 1) if threads % n == 0)
        groups = min({"columns": threads, "both": both}.get(tiling.split, 1), column_tiles)
        sharers = math.ceil(threads / groups)
        multiple = sharers // math.gcd(sharers, batches)
        count = math.ceil(row_tiles / (tiling.block or row_tiles) / multiple) * multiple
        count = min(count, row_tiles)
        return Blocks(groups, batches, count, math.ceil(row_tiles / count))

    @property
    def tasks(self) -> int:
        return self.groups * self.batches * self.in_batch
