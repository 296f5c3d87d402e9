"""The one format of weights: an `.npz` file of named arrays and a version, with no pickle.

Reading and writing arrays needs no PyTorch.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from relay_gym.benchmarks.tpugraphs.npz import NpzFile
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.core.storage import PathLike, atomic_writer, storage_errors
from relay_gym.graph.ir import Array

if TYPE_CHECKING:
    from torch import nn

M = TypeVar("M", bound="nn.Module")

VERSION = 1


class Weights(dict[str, Array]):
    """The arrays of a file. Whatever is wrong with it is a `FormatError` that names the file."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        with storage_errors("read", path), self.path.open("rb") as file:
            npz = NpzFile(self.path, file)
            super().__init__({name: npz.read(name) for name in npz})
        # A file without a version has it in the record that lies beside it.
        if (version := np.asarray(self.pop("version", VERSION)).tolist()) != VERSION:
            npz.refuse(f"it has version {version}, and not {VERSION}")
        for name, array in self.items():
            if not np.isfinite(array).all():
                npz.refuse(f"it is damaged: {name} holds NaN or infinity")

    def __missing__(self, name: str) -> Array:
        raise FormatError(f"cannot read {self.path}: {name} is missing")

    def restore(self, tensors: Mapping[str, Any], advice: str = "") -> None:
        """Overwrite each tensor with the array of its name."""
        for name, tensor in tensors.items():
            if (shape := self[name].shape) != tensor.shape:
                cause = f"{name} has the shape {shape}, and not {tuple(tensor.shape)}"
                raise FormatError(f"cannot read {self.path}: {cause}{advice}")
            tensor.detach().copy_(tensor.new_tensor(self[name]))


def save_weights(path: PathLike, tensors: Mapping[str, Any], small: bool = False) -> None:
    """Write tensors, arrays and numbers. `small` rounds them to float16, and compresses them."""
    arrays: dict[str, Any] = {}
    for name, value in tensors.items():
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        arrays[name] = array.astype(np.float16) if small and array.dtype.kind == "f" else array
        if not np.isfinite(arrays[name]).all():
            raise UsageError(
                f"training has diverged: {name} is not finite, so {path} is left alone"
            )
    with atomic_writer(path) as file:
        (np.savez_compressed if small else np.savez)(file, **arrays, version=VERSION)


def load_network(path: PathLike, network: M) -> M:
    """The network with the weights that were saved from its `state_dict`, ready to play."""
    Weights(path).restore(network.state_dict())
    return network.requires_grad_(False).eval()
