"""The user's own data for a graph's inputs: in `.npz` files, and carried by the graph itself."""

from __future__ import annotations

import tokenize
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.core.errors import Error, FormatError, UsageError, unknown
from relay_gym.core.storage import PathLike, atomic_writer, storage_errors
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.reference import converted
from relay_gym.graph.sizes import sized_for

MAX_BYTES = 2 << 30
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError, OverflowError),
)


def with_inputs(graph: Graph, inputs: Mapping[str, ArrayLike] | None) -> Graph:
    """The graph with `data` for these inputs and parameters, and with the sizes that it implies.

    The data counts in `content_hash`, and stands in wherever a run gives or draws none. The
    names `arr_0`, `arr_1` and so on, which `np.savez` makes up, go by position.
    """
    if inputs is None:
        return graph
    leaves = graph.inputs + graph.parameters
    if not isinstance(inputs, Mapping):
        raise UsageError(f"inputs must be a dict with the keys {[v.name for v in graph.inputs]}")
    named = {value.name: value for value in leaves}
    places = {f"arr_{index}": value for index, value in enumerate(leaves)} | named
    for name in inputs:
        if name not in places:
            raise unknown("input", name, named or ["none"])
    given = {places[name].name: data for name, data in inputs.items()}
    graph = sized_for(graph, given)
    chosen = (graph.values[named[name].id] for name in given)
    return graph.with_values(v._replace(data=converted(given[v.name], v)) for v in chosen)


def inputs_of(graph: Graph) -> dict[str, Array]:
    """The data that `with_inputs` gave to inputs."""
    return {value.name: value.data for value in graph.inputs if value.data is not None}


def read_inputs(path: PathLike) -> dict[str, Array]:
    """The arrays that `np.savez` or `np.savez_compressed` wrote."""
    try:
        with storage_errors("read", path), zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise FormatError(f"{path} holds more than the limit of {MAX_BYTES >> 30} GB")
            return {name.removesuffix(".npy"): _array(archive, name) for name in archive.namelist()}
    except Error:
        raise
    except _DAMAGE as error:
        advice = "write it with np.savez(path, name=array, ...)"
        raise FormatError(f"{path} is not a whole .npz of numbers ({error}): {advice}") from None


def write_inputs(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """`np.savez` itself cannot store an array named "file"."""
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
