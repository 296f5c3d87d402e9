"""The library that `optimize --out` writes, the record that describes it, and how to call it."""

from __future__ import annotations

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.compilers.backends import PlanRunner
from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.tuning.measurer import arguments_of
from relay_gym.compilers.tuning.state import State
from relay_gym.core.errors import FormatError, UsageError, unknown
from relay_gym.core.storage import PathLike, read_record, storage_errors
from relay_gym.graph.ir import Array, Shape, Value
from relay_gym.graph.reference import converted

FORMAT, VERSION = "relay-gym library", 1
LIBRARY, RECORD = "library.so", "library.json"


class Size(NamedTuple):
    """A finished plan for one size of a program. `demands` are as in `PlanRunner.export`."""

    dims: Mapping[str, int]
    state: State
    demands: Sequence[str]


def export(sizes: Sequence[Size]) -> tuple[bytes, dict[str, Any]]:
    """The library, and the fields of its record."""
    first, *others = ((*s.state.space.program(s.state.plan), s.demands) for s in sizes)
    space, graphs = sizes[0].state.space, [size.state.space.graph for size in sizes]
    arguments = (*first, others) if others or first[2] else first[:2]
    key = "library", *((size.state.space, size.state.plan) for size in sizes)
    content = space.remembered(key, lambda: space.ask(PlanRunner.export, *arguments).unwrap())
    count = len(space.graph.outputs) - len(sizes[0].demands)
    inputs = zip(*map(arguments_of, graphs), strict=True)
    outputs = zip(*(graph.outputs[:count] for graph in graphs), strict=True)
    return content, {
        "sizes": [size.dims for size in sizes],
        "inputs": [{"name": values[0].name, **_types(values)} for values in inputs],
        "outputs": list(map(_types, outputs)),
        "target": json.loads(space.machine.target),
        "threads": space.machine.threads,
        "backend": space.backend.name,
        "tvm": toolchain_version(space.backend.name),
        "relay_gym": metadata.version("relay-gym"),
        "sha256": hashlib.sha256(content).hexdigest(),
    }


def describe_dims(dims: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in dims.items())


def _types(values: Sequence[Value]) -> dict[str, Any]:
    return {"dtype": values[0].dtype, "shapes": [value.shape for value in values]}


class Library:
    """Call it with NumPy arrays, by name or in the order of `inputs`. It returns a tuple of them.

    Their shapes pick the size. Several threads may call it at once. `record` is `library.json`.
    """

    def __init__(self, folder: PathLike) -> None:
        from relay_gym.compilers.backends.worker.libraries import Runner
        from relay_gym.compilers.backends.worker.targets import missing_features

        path = Path(folder, LIBRARY).expanduser()
        self.record = record = read_record(path.with_name(RECORD), FORMAT, VERSION)
        try:
            self.inputs = {each["name"]: each["dtype"] for each in record["inputs"]}
            self._sizes = {
                tuple(tuple(each["shapes"][i]) for each in record["inputs"]): dict(dims)
                for i, dims in enumerate(record["sizes"])
            }
            backend, digest, made_by = record["backend"], record["sha256"], record["tvm"]
            threads, missing = int(record["threads"]), missing_features(record["target"])
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError(f"{path.with_name(RECORD)} is damaged: {error!r:.200}") from None
        if backend == "relay":
            raise UsageError(f"{path} is for the graph executor of TVM {made_by}")
        if missing:
            raise UsageError(f"{path} needs {', '.join(missing)}, which this CPU lacks")
        # The system would not load a path again, even after `optimize` has replaced the file.
        with tempfile.TemporaryDirectory() as private, storage_errors("read", path):
            copy = Path(shutil.copy(path, private))
            if hashlib.sha256(copy.read_bytes()).hexdigest() != digest:
                raise FormatError(f"{path} is damaged, or is not the one that {RECORD} describes")
            try:
                self._run = Runner(copy, threads)
            except RuntimeError as error:
                raise UsageError(f"{path}, from TVM {made_by}, does not load: {error}") from None

    def __call__(self, /, *ordered: ArrayLike, **named: ArrayLike) -> tuple[Array, ...]:
        given: dict[str, Any] = dict(zip(self.inputs, ordered, strict=False)) | named
        for name in named.keys() - self.inputs.keys():
            raise unknown("input", name, self.inputs)
        if not len(ordered) + len(named) == len(given) == len(self.inputs):
            raise UsageError(f"give each of these inputs once: {', '.join(self.inputs)}")
        arrays = [_converted(given[name], name, dtype) for name, dtype in self.inputs.items()]
        if (shapes := tuple(array.shape for array in arrays)) not in self._sizes:
            offered = "; or ".join(map(self._describe, self._sizes))
            raise UsageError(f"this library takes {offered}. It got {self._describe(shapes)}")
        try:
            return self._run(arrays)
        except ValueError as error:
            raise UsageError(str(error)) from None

    def _describe(self, shapes: tuple[Shape, ...]) -> str:
        text = ", ".join(map("{} {}".format, self.inputs, shapes))
        dims = describe_dims(self._sizes.get(shapes, {}))
        return f"{text} for {dims}" if dims else text


def _converted(given: ArrayLike, name: str, dtype: str) -> Array:
    shape: Shape = ()
    with contextlib.suppress(
        TypeError, ValueError, RuntimeError
    ):  # `converted` says what is wrong.
        shape = np.shape(given)
    return converted(given, Value(0, shape, dtype, "input", name))


def load_library(folder: PathLike) -> Library:
    """The program in a folder of `relay-gym optimize --out`. This runs the machine code in it."""
    return Library(folder)
