"""One graph with its configurations and their recorded run times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.compilers.runtime import memory
from relay_gym.core.errors import TooLarge, UsageError
from relay_gym.graph.ir import Array


class UnknownConfig(UsageError, IndexError):
    """A configuration that the file lacks."""


@dataclass(frozen=True, eq=False, repr=False)
class Measurements:
    """What `read` finds in one TpuGraphs file. The arrays are read-only.

    A *row* is a line of the file. A *configuration* is a distinct row, numbered in order of first
    appearance. A run time that was not recorded is NaN.
    """

    path: Path
    kind: Literal["layout", "tile"]
    node_features: Array
    """(nodes, width), as in the file."""
    opcodes: Array
    edges: Array
    """(edges, 2), where [u, v] means that u consumes v."""
    configurable: Array
    """The nodes that a layout sets. A tile size belongs to the whole kernel, and names none."""
    runtimes: Array
    """Each configuration's least run time among its rows; for tiles, over the normaliser."""
    config_of_row: Array
    first_row: Array
    """Each configuration's first row."""
    _codes: Array
    _settings: Array
    _read: Callable[[Path], Measurements] | None = None
    """What opens the file again in another process."""

    @property
    def num_nodes(self) -> int:
        return len(self.opcodes)

    @property
    def num_configs(self) -> int:
        return len(self.runtimes)

    @property
    def num_rows(self) -> int:
        return len(self.config_of_row)

    @property
    def widths(self) -> tuple[int, int]:
        """The number of features of a node, and of a node's settings."""
        return self.node_features.shape[1], self._settings.shape[1]

    @cached_property
    def measured(self) -> Array:
        """The configurations that have a run time."""
        return np.flatnonzero(~np.isnan(self.runtimes))

    @property
    def labelled(self) -> bool:
        return len(self.measured) > 0

    def require_labels(self) -> None:
        if not self.labelled:
            raise UsageError(
                f"{self.path} is unlabelled: like every upstream test file it holds no run times. "
                "Use the train or valid split, or `relay-gym tpugraphs predict`"
            )

    def numbers(self, configs: ArrayLike | slice | None = None) -> Array:
        """The configurations that an index, a mask or a slice names; by default all."""
        if configs is None or isinstance(configs, slice):
            return np.arange(*(configs or slice(None)).indices(self.num_configs))
        chosen, count = np.atleast_1d(configs), self.num_configs
        if chosen.dtype == bool and chosen.shape == (count,):
            return np.flatnonzero(chosen)
        is_whole = chosen.ndim == 1 and (chosen.dtype.kind in "iu" or not chosen.size)
        if not is_whole or ((chosen < -count) | (chosen >= count)).any():
            raise UnknownConfig(
                f"{self.path} has the configurations 0 to {count - 1}, not {configs!r:.80}"
            )
        return chosen.astype(int)

    def configs(self, indices: ArrayLike | slice, nodes: Array | slice = slice(None)) -> Array:
        """The features of some configurations, as float32 of shape (indices, nodes, width).

        `nodes` are positions in `configurable`. A tile configuration has one "node".
        """
        chosen = indices if isinstance(indices, slice) else self.numbers(indices)
        codes = self._codes[chosen][:, nodes]
        size = 4 * len(codes) * codes.shape[1] * self.widths[1]
        if size > memory.SMALL and size > memory.machine_memory().available:
            raise TooLarge(
                f"{len(codes):,} configurations of {self.path} take {size >> 20:,} MB, which is"
                " more than is free: take fewer at a time"
            )
        return (
            np.array(codes, np.float32) if codes.ndim == 3 else self._settings.take(codes, axis=0)
        )

    def describe(self) -> dict[str, Any]:
        """The sizes, as `relay-gym tpugraphs info` prints them."""
        return {
            "kind": self.kind,
            "nodes": self.num_nodes,
            "edges": len(self.edges),
            "configurable": len(self.configurable),
            "configs": self.num_rows,
            "unique_configs": self.num_configs,
            "labelled": self.labelled,
            "node_width": self.widths[0],
            "config_width": self.widths[1],
        }

    def __repr__(self) -> str:
        return (
            f"<Measurements {self.path.name}: {self.num_nodes} nodes, {self.num_configs} configs>"
        )

    def __deepcopy__(self, memo: object) -> Measurements:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._read is None:
            return Measurements, tuple(getattr(self, field.name) for field in fields(self))
        return self._read, (self.path,)
