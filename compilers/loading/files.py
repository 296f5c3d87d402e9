"""One way in for Relay text, ONNX and TVMScript. A file's suffix says which it is."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path

from relay_gym.compilers.loading.sources import Script, Source
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.core.errors import UsageError
from relay_gym.core.storage import PathLike, read_text
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.sizes import checked_dims

SUFFIXES = (".relay", ".onnx", ".py")


def load(
    path: PathLike, dims: Mapping[str, int] | None = None, *, run_python: bool = False
) -> Graph:
    """The graph in a file of Relay text, an `.onnx` model, or a `.py` file of TVMScript.

    `dims` binds unknown sizes by name; the others are 2. TVMScript is Python, so it is read only
    with `run_python`, in a worker.
    """
    return source_of(path, dims, run_python).read().graph


def source_of(
    path: PathLike,
    dims: Mapping[str, int] | None = None,
    run_python: bool = False,
    limits: Limits | None = None,
    examples: Mapping[str, Array] | None = None,
) -> Source:
    """The program in a file. `examples` of an ONNX model's inputs may give its sizes."""
    suffix, dims = Path(path).suffix.lower(), checked_dims(dims, None)
    if suffix == ".py":
        code = read_text(path)
        if not run_python:
            raise UsageError(
                f"{path} is TVMScript, which is Python: reading it runs it, and it can do all that"
                " you can. If you trust it, pass --run-python (in Python, run_python=True)"
            )
        return Script(path, dims, limits, code)
    if suffix in (".pt", ".pth", ".pt2", ".safetensors"):
        raise UsageError(
            f"{path} is no graph: export the model to ONNX, or write it with"
            " relay_gym.save(relay_gym.trace(model, x), 'model.relay')"
        )
    if suffix != ".onnx":
        return Source(path, dims, limits)
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UsageError(f"reading {path} needs the onnx extra: pip install 'relay-gym[onnx]'")
    from relay_gym.compilers.loading.onnx_models import open_model

    return open_model(path, dims, limits, examples or {})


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
