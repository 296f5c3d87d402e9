"""The library that `optimize --out` writes, the record that describes it, and how to call it."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from relay_gym.compilers.backends.running import toolchain_version
from relay_gym.compilers.tuning.measurer import arguments_of
from relay_gym.compilers.tuning.state import State
from relay_gym.core.errors import FormatError, UsageError, unknown
from relay_gym.core.storage import PathLike, read_record, storage_errors, write_file, write_record
from relay_gym.graph.ir import Array, Value
from relay_gym.graph.reference import converted

FORMAT, VERSION = "relay-gym library", 1
LIBRARY, RECORD = "library.so", "library.json"


def save_library(folder: Path, state: State, demands: Sequence[str] = ()) -> None:
    """Of a finished plan. `demands` are as in `PlanRunner.export`."""
    content, space = state.measurer.library(state.plan, demands), state.space
    outputs = space.graph.outputs[: len(space.graph.outputs) - len(demands)]
    fields = {
        "inputs": [{"name": v.name, **v.type._asdict()} for v in arguments_of(space.graph)],
        "outputs": [value.type._asdict() for value in outputs],
        "target": json.loads(space.machine.target),
        "threads": space.machine.threads,
        "backend": space.backend.name,
        "tvm": toolchain_version(space.backend.name),
        "relay_gym": metadata.version("relay-gym"),
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    write_file(folder / LIBRARY, content)
    write_record(folder / RECORD, FORMAT, VERSION, fields)


class Library:
    """Call it with NumPy arrays, by name or in the order of `inputs`. It returns a tuple of them.

    Several threads may call it at once. `record` holds all that `library.json` says.
    """

    def __init__(self, folder: PathLike) -> None:
        from relay_gym.compilers.backends.worker.libraries import Runner
        from relay_gym.compilers.backends.worker.targets import missing_features

        path = Path(folder, LIBRARY).expanduser()
        self.record = record = read_record(path.with_name(RECORD), FORMAT, VERSION)
        try:
            self.inputs = {
                each["name"]: Value(0, tuple(each["shape"]), each["dtype"], "input", each["name"])
                for each in record["inputs"]
            }
            backend, digest, made_by = record["backend"], record["sha256"], record["tvm"]
            threads, missing = int(record["threads"]), missing_features(record["target"])
        except (KeyError, TypeError, ValueError) as error:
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
        arrays = [converted(given[name], value) for name, value in self.inputs.items()]
        try:
            return self._run(arrays)
        except ValueError as error:
            raise UsageError(str(error)) from None


def load_library(folder: PathLike) -> Library:
    """The program in a folder of `relay-gym optimize --out`. This runs the machine code in it."""
    return Library(folder)
