"""Graphs in files: Relay text, with the data of parameters in an .npz beside it."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from relay_gym.core.errors import Error, FormatError, UsageError
from relay_gym.core.ownership import claim_file, signed, signed_by
from relay_gym.core.storage import PathLike, atomic_writer, read_text, storage_errors, write_file
from relay_gym.graph.ir import Array, Graph, TensorType
from relay_gym.graph.text.printer import to_relay
from relay_gym.graph.text.reader import MAX_TEXT, read_graph

_FORMAT = {"format": "relay-gym weights", "version": 1}
_INDEX = "index.json"
_MAX_INDEX = 64 << 20
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(LookupError, TypeError, ValueError, MemoryError),
)


def save(graph: Graph, path: PathLike) -> None:
    """Write the graph's text to `path`, and the data of its parameters to `path` + ".npz"."""
    _save(graph, to_relay(graph), path)


def save_signed(graph: Graph, path: PathLike, command: str) -> None:
    """`save`, with a comment by which the command knows the file from a user's saved model."""
    _save(graph, signed(to_relay(graph), command, "//"), path)


def _save(graph: Graph, text: str, path: PathLike) -> None:
    beside = Path(f"{path}.npz")
    claim_file(beside, _holds_weights)
    weights = {value.name: value.data for value in graph.parameters if value.data is not None}
    if not weights:
        write_file(path, text)
        with storage_errors("remove", beside):  # It would be taken for this graph's.
            beside.unlink(missing_ok=True)
        return
    with atomic_writer(beside) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_INDEX), json.dumps(_FORMAT | {"names": list(weights)}))
        for number, data in enumerate(weights.values()):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, data, allow_pickle=False)
        write_file(path, text)  # If this fails, the old weights stay with the old text.


def claim_program(path: PathLike, command: str) -> None:
    """Refuse a place where `save_signed` would replace what it did not write for this command."""
    if Path(path).suffix.lower() in (".onnx", ".py"):  # It would be read back as ONNX or TVMScript.
        raise UsageError(f"{command} writes Relay text, so {path} needs a suffix such as .relay")
    claim_file(path, signed_by(command, "//"))
    claim_file(f"{path}.npz", lambda beside: os.path.exists(path) and _holds_weights(beside))


def load(path: PathLike, dims: Mapping[str, int] | None = None) -> Graph:
    """The graph in a file of Relay text, with the weights that `save` left beside it.

    `dims` gives unknown sizes, as in `parse`.
    """
    text, beside = read_text(path, MAX_TEXT), Path(f"{path}.npz")
    if not os.path.exists(beside):
        return read_graph(text, str(path), dims=dims)
    with storage_errors("read", beside), _damage(beside), zipfile.ZipFile(beside) as archive:
        numbers = _index(archive)

        def weights(name: str, type_: TensorType) -> Array | None:
            return _weight(archive, numbers[name], name, type_) if name in numbers else None

        return read_graph(text, str(path), weights, dims)


@contextlib.contextmanager
def _damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole file of weights: {error}") from None


def _holds_weights(path: Path) -> bool:
    with _damage(path), zipfile.ZipFile(path) as archive:
        return bool(_index(archive))


def _index(archive: zipfile.ZipFile) -> dict[str, int]:
    with archive.open(_INDEX) as member:
        index = json.loads(member.read(_MAX_INDEX))
    if (found := {key: index[key] for key in _FORMAT}) != _FORMAT:
        raise FormatError(f"{archive.filename} has {found}, and this relay-gym reads {_FORMAT}")
    return {name: number for number, name in enumerate(index["names"])}


def _weight(archive: zipfile.ZipFile, number: int, name: str, type_: TensorType) -> Array:
    """The header is read first, so that no more is unpacked than the text declares."""
    with archive.open(f"{number}.npy") as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if (found := TensorType(shape, dtype.name)) != type_:
            raise FormatError(f"{archive.filename} has {found} for {name}, which is {type_}")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
