"""Check a TpuGraphs file and encode it compactly, a few megabytes of configurations at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from relay_gym.benchmarks.tpugraphs.npz import NpzFile
from relay_gym.graph.ir import Array, Shape

_Encoder = Callable[[Array], Array | None]


def convert(npz: NpzFile, out: BinaryIO) -> tuple[str, np.dtype, Shape, dict[str, Array]]:
    """Write the codes of the distinct configurations to `out`, from its start.

    Returns the kind of file, the type and shape of the codes, and the other arrays of
    `Measurements`.
    """
    tile = "node_config_feat" not in npz and "config_feat" in npz
    key = "config_feat" if tile else "node_config_feat"
    arrays = _graph(npz, tile)
    shape = npz.shape(key)
    expected = (-1, -1) if tile else (-1, len(arrays["configurable"]), -1)
    _check_shape(npz, key, shape, expected)
    if 0 in (shape[0], shape[-1]):
        npz.refuse(f"{key} is empty: its shape is {shape}")
    times = row_times(npz, shape[0], tile)

    # A node has few distinct settings, so one byte nearly always names one.
    for dtype in (np.uint8, np.uint16, np.int8, np.float32):
        book = _Codebook(shape[-1], dtype)
        out.seek(0)
        out.truncate()
        config_of_row = _write_distinct(npz, key, book.encode, out)
        if config_of_row is not None:
            break
    assert config_of_row is not None
    first_row = np.unique(config_of_row, return_index=True)[1]
    runtimes = np.full(len(first_row), np.nan)
    np.fmin.at(runtimes, config_of_row, times)
    arrays.update(
        runtimes=runtimes, config_of_row=config_of_row, first_row=first_row, _settings=book.settings
    )
    codes = (len(first_row), 1 if tile else shape[1], *([shape[-1]] if book.plain else []))
    return "tile" if tile else "layout", np.dtype(dtype), codes, arrays


class _Codebook:
    """Numbers the distinct settings of a node. With a signed type it only narrows them."""

    def __init__(self, width: int, dtype: type[np.number]) -> None:
        self.plain = np.dtype(dtype).kind != "u"
        self.settings = np.zeros((0, width), np.float32)
        self._dtype = np.dtype(dtype)
        self._hashes = np.zeros(0, np.uint64)
        self._weights = np.random.default_rng(0).integers(1 << 63, size=width, dtype=np.uint64) | 1

    def encode(self, chunk: Array) -> Array | None:
        """The codes of (rows, nodes, width) settings, or None if the type cannot name them all."""
        if self.plain:
            with np.errstate(invalid="ignore"):
                narrow = chunk.astype(self._dtype)
            return narrow if np.array_equal(narrow, chunk) else None
        flat = chunk.reshape(-1, chunk.shape[-1])
        hashes, first, inverse = np.unique(
            flat.view(np.uint32) @ self._weights, return_index=True, return_inverse=True
        )
        new = ~np.isin(hashes, self._hashes)
        self._hashes = np.concatenate([self._hashes, hashes[new]])
        self.settings = np.concatenate([self.settings, flat[first[new]]])
        if len(self.settings) > 1 << 8 * self._dtype.itemsize:
            return None
        order = self._hashes.argsort()
        codes: Array = order[self._hashes.searchsorted(hashes, sorter=order)][inverse]
        if not np.array_equal(self.settings.take(codes, axis=0), flat):  # Two hashes collided.
            return None
        return codes.astype(self._dtype).reshape(chunk.shape[:2])


def _write_distinct(npz: NpzFile, key: str, encode: _Encoder, out: BinaryIO) -> Array | None:
    """Write each distinct row once. Returns each row's number, or None if `encode` gave up."""
    numbers: dict[bytes, int] = {}
    config_of_row = []
    for chunk in npz.chunks(key):
        codes = encode(_floats(npz, key, chunk if chunk.ndim == 3 else chunk[:, None]))
        if codes is None:
            return None
        for row in map(np.ndarray.tobytes, codes):
            digest = hashlib.sha256(row).digest()[:16]
            if digest not in numbers:
                numbers[digest] = len(numbers)
                out.write(row)
            config_of_row.append(numbers[digest])
    return np.array(config_of_row, np.int64)


def _graph(npz: NpzFile, tile: bool) -> dict[str, Array]:
    features = _floats(npz, "node_feat", _shaped(npz, "node_feat", (-1, -1)))
    if not features.size:
        npz.refuse(f"node_feat is empty: its shape is {features.shape}")
    nodes = len(features)
    if "node_splits" in npz:
        _indices(npz, "node_splits", npz.shape("node_splits"), nodes + 1)
    no_nodes = np.zeros(0, np.int64)
    return {
        "node_features": features,
        "opcodes": _indices(npz, "node_opcode", (nodes,), 256).astype(np.uint8),
        "edges": _indices(npz, "edge_index", (-1, 2), nodes),
        "configurable": no_nodes if tile else _indices(npz, "node_config_ids", (-1,), nodes),
    }


def row_times(npz: NpzFile, rows: int, tile: bool) -> Array:
    """Each row's run time. The files write 0 for none."""
    times = _times(npz, "config_runtime", rows)
    if tile:
        normalisers = _times(npz, "config_runtime_normalizers", rows)
        if (np.isnan(normalisers) > np.isnan(times)).any():
            npz.refuse("config_runtime_normalizers holds 0 for a row that has a run time")
        times /= normalisers
    return times


def _times(npz: NpzFile, key: str, rows: int) -> Array:
    values = _shaped(npz, key, (rows,))
    _floats(npz, key, values)
    if values.min() < 0:
        npz.refuse(f"{key} holds the negative value {values.min()}")
    return np.where(values.astype(np.float32) > 0, values.astype(np.float64), np.nan)


def _indices(npz: NpzFile, key: str, shape: Shape, limit: int) -> Array:
    values = _shaped(npz, key, shape)
    with np.errstate(all="ignore"):
        wrong = values[~((values >= 0) & (values < np.int64(limit)) & (values == values // 1))]
    if len(wrong):
        npz.refuse(f"{key} holds {wrong[0]}, out of the range of whole numbers 0 to {limit - 1}")
    return values.astype(np.int64)


def _floats(npz: NpzFile, key: str, values: Array) -> Array:
    with np.errstate(all="ignore"):
        floats: Array = np.add(values, 0, dtype=np.float32, order="C")  # -0.0 becomes 0.0.
    if not np.isfinite(floats).all():
        npz.refuse(f"{key} holds a value that is not a finite float32")
    return floats


def _shaped(npz: NpzFile, key: str, expected: Shape) -> Array:
    values = npz.read(key)
    if values.shape == (0,) and expected == (-1, 2):  # An empty list of edges, saved as it is.
        return values.reshape(0, 2)
    _check_shape(npz, key, values.shape, expected)
    return values


def _check_shape(npz: NpzFile, key: str, shape: Shape, expected: Shape) -> None:
    """-1 in `expected` stands for any size."""
    if len(shape) != len(expected) or any(
        e not in (n, -1) for n, e in zip(shape, expected, strict=True)
    ):
        npz.refuse(f"{key} has the shape {shape}, not {str(expected).replace('-1', 'any')}")
