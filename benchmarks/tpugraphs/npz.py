"""A reader of `.npz` files that checks declared sizes first and can stream an array by rows."""

from __future__ import annotations

import contextlib
import math
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

import numpy as np

from relay_gym.core.errors import Error, FormatError
from relay_gym.graph.ir import Array, Shape

MAX_WHOLE_BYTES = 256 << 20
"""The limit for an array that is read whole. The dataset's largest takes 24 MB."""

MAX_STREAMED_BYTES = 64 << 30
MAX_ROWS = 2_000_000
"""The limit for each dimension of an array. The dataset's largest is 100,040."""

_CHUNK_BYTES = 4 << 20
_DEFLATE_RATIO = 1032  # No deflate stream expands by more.
_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


class NpzFile:
    """The numeric arrays in an open `.npz` file. Whatever is wrong with it is a `FormatError`."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path = path
        self._size = file.seek(0, 2)
        with self._damage("it is truncated, or no .npz file"):
            self._zip = zipfile.ZipFile(file)

    def __contains__(self, key: str) -> bool:
        return f"{key}.npy" in self._zip.namelist()

    def __iter__(self) -> Iterator[str]:
        return (name.removesuffix(".npy") for name in self._zip.namelist())

    def refuse(self, cause: str) -> NoReturn:
        raise FormatError(f"cannot read {self._path}: {cause}")

    def shape(self, key: str) -> Shape:
        with self._open(key) as (_, shape, _, _):
            return shape

    def read(self, key: str) -> Array:
        """A whole array."""
        with self._open(key) as (stream, shape, by_columns, dtype):
            if math.prod(shape) * max(dtype.itemsize, 4) > MAX_WHOLE_BYTES:
                self.refuse(f"{key} of shape {shape} is over the {MAX_WHOLE_BYTES >> 20} MB limit")
            flat = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype)
            return flat.reshape(shape, order="F" if by_columns else "C")

    def chunks(self, key: str) -> Iterator[Array]:
        """An array as runs of rows, a few megabytes each."""
        with self._open(key) as (stream, shape, by_columns, dtype):
            row = math.prod(shape[1:])
            if row > _CHUNK_BYTES:
                self.refuse(f"a row of {key}, of shape {shape}, is over {_CHUNK_BYTES} values")
            step = max(1, _CHUNK_BYTES // max(1, 4 * row))
            whole = self.read(key) if by_columns else None  # Its rows are not in one piece.
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                if whole is None:
                    data = stream.read(rows * row * dtype.itemsize)
                    yield np.frombuffer(data, dtype).reshape(rows, *shape[1:])
                else:
                    yield whole[start : start + rows]

    @contextlib.contextmanager
    def _open(self, key: str) -> Iterator[tuple[IO[bytes], Shape, bool, np.dtype]]:
        """The data's stream, and the header: the shape, whether it lies by columns, the type."""
        if key not in self:
            self.refuse(f"the key {key} is missing")
        member = self._zip.getinfo(f"{key}.npy")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            self.refuse(f"{key} is compressed in a way that NumPy does not write")
        with self._damage(f"{key} is damaged"), self._zip.open(member) as stream:
            shape, by_columns, dtype = _read_header(stream)
            if dtype.kind not in "biuf":
                self.refuse(f"{key} holds {dtype}, not numbers")
            declared = math.prod(shape) * dtype.itemsize
            if declared > MAX_STREAMED_BYTES or not all(0 <= n <= MAX_ROWS for n in shape):
                self.refuse(
                    f"{key} declares the absurd shape {shape}: the limits are "
                    f"{MAX_ROWS} a dimension and {MAX_STREAMED_BYTES >> 30} GB"
                )
            if stream.tell() + declared != member.file_size or (
                declared > min(member.compress_size, self._size) * _DEFLATE_RATIO
            ):
                self.refuse(f"{key} declares the shape {shape}, which is not the size of its data")
            yield stream, shape, by_columns, dtype

    @contextlib.contextmanager
    def _damage(self, cause: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # zipfile, zlib and NumPy raise a dozen kinds between them.
            raise FormatError(f"cannot read {self._path}: {cause} ({error!s:.200})") from None


def _read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    major, _ = np.lib.format.read_magic(stream)
    if major > 1:  # NumPy would read a header of any declared length before it objects.
        if int.from_bytes(stream.read(4), "little") > 1 << 16:
            raise ValueError("its header is too long")
        stream.seek(np.lib.format.MAGIC_LEN)
    with warnings.catch_warnings(action="ignore"):
        return _HEADERS[min(major, 2)](stream)
