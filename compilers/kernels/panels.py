"""The right operand of a product in panels: for each tile of columns, all its terms in a row."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from relay_gym.compilers.kernels.stages import Fused, Product, Rows, Stage, Tiling
from relay_gym.compilers.kernels.winograd import transformed_filters
from relay_gym.graph.ir import Array


class Columns(NamedTuple):
    """Columns cut into tiles of vectors. What would overhang moves back, and so is done twice."""

    extent: int
    lanes: int
    vectors: int
    line: int = 0
    """If the columns are pixels: the length of their lines, at whose ends vectors move back too."""

    @staticmethod
    def of(extent: int, lanes: int, vectors: int = 1) -> Columns:
        """With vectors and tiles narrowed until they fit."""
        lanes = min(lanes, 1 << extent.bit_length() - 1)
        return Columns(extent, lanes, min(vectors, math.ceil(extent / lanes)))

    @property
    def all_vectors(self) -> int:
        line = self.line or self.extent
        return self.extent // line * math.ceil(line / self.lanes)

    @property
    def tiles(self) -> int:
        return math.ceil(self.all_vectors / self.vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def indices(self) -> Array:
        """The columns of each tile."""
        first = np.minimum(np.arange(self.tiles) * self.vectors, self.all_vectors - self.vectors)
        starts = (first[:, None] + np.arange(self.vectors)) * self.lanes
        line = self.line or self.extent
        lines, starts = np.divmod(starts, math.ceil(line / self.lanes) * self.lanes)
        starts = lines * line + np.minimum(starts, line - self.lanes)
        return np.reshape(starts[..., None] + np.arange(self.lanes), (self.tiles, -1))


class Panels(NamedTuple):
    """A constant argument as the kernel takes it: (batch, tiles, terms, width).

    For Winograd's method it holds the transformed filters, and then those that were given.
    """

    stage: Stage
    columns: Columns
    winograd: int

    @property
    def size(self) -> int:
        assert not isinstance(self.stage, Rows) and self.stage.right
        batch, terms, _ = self.stage.right.view.shape
        terms += terms // 9 * (self.winograd + 2) ** 2 if self.winograd else 0
        return batch * self.columns.tiles * terms * self.columns.width

    def pack(self, data: Array) -> Array:
        assert not isinstance(self.stage, Rows) and self.stage.right
        if isinstance(self.stage, Product) and self.stage.word > 1:
            data = data.ravel().view(word_type(data.dtype, self.stage.word))
        if not self.winograd:
            return self._cut(self.stage.right.view.of(data))
        assert isinstance(self.stage, Product) and self.stage.filters
        filters, shape = self.stage.filters.of(data), (1, -1, self.columns.extent)
        forms = transformed_filters(filters, self.winograd), filters.transpose(2, 3, 1, 0)
        return np.concatenate([self._cut(form.reshape(shape)) for form in forms])

    def _cut(self, matrices: Array) -> Array:
        return np.ascontiguousarray(matrices.take(self.columns.indices(), 2).swapaxes(1, 2)).ravel()


def word_type(dtype: DTypeLike, word: int) -> str:
    """The integer that holds several, and has a sign if they have."""
    return np.dtype(f"{np.dtype(dtype).kind}{word * np.dtype(dtype).itemsize}").name


def stages_of(kernel: Fused, tiling: Tiling) -> tuple[Stage, ...]:
    """The stages as the tiling's algorithm has them."""
    if tiling.algorithm != "transposed":
        return kernel.stages
    return tuple(s.swapped() if isinstance(s, Product) else s for s in kernel.stages)


def columns_of(stage: Stage, tiling: Tiling) -> Columns:
    columns = Columns.of(stage.formula.target.view.shape[2], tiling.lanes, tiling.vectors)
    if tiling.algorithm != "transposed" or not isinstance(stage, Product):
        return columns
    views = (operand.view for operand in (stage.right, *stage.formula.operands))
    line = math.gcd(*(view.innermost(2)[0] for view in views))
    return columns._replace(line=line) if line > columns.lanes and line % columns.lanes else columns


def constant_panels(kernel: Fused, tiling: Tiling) -> dict[int, Panels]:
    """The arguments that are packed at compile time, by their positions."""
    return {
        stage.right.argument: Panels(stage, columns_of(stage, tiling), tiling.winograd)
        for stage in stages_of(kernel, tiling)
        if not isinstance(stage, Rows) and stage.right and kernel.is_constant(stage.right)
    }


def argument_sizes(kernel: Fused, tiling: Tiling) -> list[int]:
    packed = constant_panels(kernel, tiling)
    return [packed[i].size if i in packed else size for i, size in enumerate(kernel.sizes)]
