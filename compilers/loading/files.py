"""One way in for Relay text, ONNX and TVMScript. A file's suffix says which it is."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from relay_gym.compilers.loading.lifting import ask
from relay_gym.compilers.runtime.tasks import Limits, Verdict
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.core.storage import PathLike, read_text
from relay_gym.graph import text
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.sizes import DEFAULT_SIZE, checked_dims

if TYPE_CHECKING:
    from relay_gym.compilers.loading.onnx_models import Model

SUFFIXES = (".relay", ".onnx", ".py")


class Loaded(NamedTuple):
    """A graph, with the ONNX model and the sizes that TVM's importer made it from, if any."""

    graph: Graph
    model: Model | None = None
    dims: Mapping[str, int] | None = None


def load(
    path: PathLike, dims: Mapping[str, int] | None = None, *, run_python: bool = False
) -> Graph:
    """The graph in a file of Relay text, an `.onnx` model, or a `.py` file of TVMScript.

    `dims` binds unknown sizes by name; the others are 2. TVMScript is Python, so it is read only
    with `run_python`, in a worker.
    """
    return read(path, dims, run_python).graph


def read(
    path: PathLike,
    dims: Mapping[str, int] | None = None,
    run_python: bool = False,
    limits: Limits | None = None,
    examples: Mapping[str, Array] | None = None,
) -> Loaded:
    """What `load` reads. A failure of TVM's importer is a `CompilerError`.

    The shapes of `examples` of its inputs bind those sizes of an ONNX model that `dims` does not.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".py":
        return Loaded(_script(path, dims, run_python, limits))
    if suffix != ".onnx":
        return Loaded(text.load(path, dims))
    if importlib.util.find_spec("onnx") is None:
        raise UsageError(f"reading {path} needs the onnx extra: pip install 'relay-gym[onnx]'")
    from relay_gym.compilers.loading.onnx_models import read_model

    model = read_model(path, limits)
    dims = model.sizes_of(examples or {}) | checked_dims(dims, None)
    return Loaded(*model.imported(dims, limits), dims)


def program_files(folder: Path, run_python: bool = False) -> list[Path]:
    """The programs in a folder and below it, hidden ones aside, in order of name."""
    suffixes = [suffix for suffix in SUFFIXES if run_python or suffix != ".py"]
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part[0] == "." for part in path.relative_to(folder).parts)
    ]


def _script(
    path: PathLike, dims: Mapping[str, int] | None, run_python: bool, limits: Limits | None
) -> Graph:
    source = read_text(path)
    if not run_python:
        raise UsageError(
            f"{path} is TVMScript, which is Python: reading it runs it, and it can do all that you"
            " can. If you trust it, pass --run-python (in Python, run_python=True)"
        )
    arguments = {"text": source, "dims": checked_dims(dims, None), "default": DEFAULT_SIZE}
    outcome = ask("from_script:imported", limits, True, **arguments)
    if outcome.verdict is Verdict.UNSUPPORTED:
        raise text.UnsupportedConstruct(f"{path}: {outcome.message}")
    if outcome.verdict is not Verdict.OK:
        raise FormatError(f"{path} is not TVMScript that this TVM reads: {outcome.message:.1000}")
    graph: Graph = outcome.value[0]
    checked_dims(dims, outcome.value[1])
    return graph
