"""What a back end is, and the table of them."""

from __future__ import annotations

import abc
import importlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from relay_gym.compilers.tasks import Limits, Task
from relay_gym.graph.errors import UsageError, look_up, unknown, whole_number
from relay_gym.graph.ir import Graph


class Backend(abc.ABC):
    """The owner's side of one TVM. Its other side is the worker module named by `tasks`.

    That module has these functions, where `program` is what `encode` returns:

    - `version() -> str`
    - `infer(program)`: the (shape, dtype) of each output, by TVM's own type inference.
    - `text(program, passes) -> str`: TVM's own text after some passes.
    - `rewriting_passes(program, passes) -> list[str]`: those that, each on its own, change it.
    - `execute(program, arguments, passes, target)`: compiles it for a `target_config`, runs it on
      a list of arrays for its inputs and parameters, and returns the list of outputs.
    - optionally `warm_up()`, which the nursery calls before it forks.
    """

    name: str
    tasks: str

    @property
    @abc.abstractmethod
    def passes(self) -> tuple[str, ...]:
        """The names that a pipeline may hold."""

    @property
    @abc.abstractmethod
    def rewarded_passes(self) -> tuple[str, ...]:
        """The graph optimisations that need no LLVM and leave some graphs unchanged."""

    @abc.abstractmethod
    def encode(self, graph: Graph) -> Any:
        """The graph as the worker takes it, without the data of its parameters."""

    def interpreter(self) -> str | None:
        """The Python that has this TVM, or None for our own."""
        return None

    def task(self, function: str, limits: Limits | None = None, **arguments: Any) -> Task:
        """A call of one of the functions above."""
        return Task(self.name, f"{self.tasks}:{function}", arguments, limits or Limits())


BACKENDS: dict[str, Backend | str] = {
    "relax": "relay_gym.compilers.relax_backend",
    "relay": "relay_gym.compilers.relay_backend",
}


def get_backend(name: str) -> Backend:
    entry = look_up("back end", name, BACKENDS)
    backend: Backend = importlib.import_module(entry).BACKEND if isinstance(entry, str) else entry
    return backend


def register_backend(backend: Backend) -> None:
    """Add a back end under its name."""
    BACKENDS[backend.name] = backend


@dataclass(frozen=True)
class Pipeline:
    """How a graph is compiled: some passes, and then the back end's default build.

    `target` is a kind such as "llvm", with options as in "llvm -mcpu=znver1", or TVM's JSON.
    `opt_level` is LLVM's: 0 turns its optimiser off.
    """

    backend: str = "relax"
    passes: tuple[str, ...] = ()
    target: str = "llvm"
    opt_level: int = 3

    def __post_init__(self) -> None:
        given: Iterable[str] = self.passes
        object.__setattr__(self, "passes", (given,) if isinstance(given, str) else tuple(given))
        known = get_backend(self.backend).passes
        for name in self.passes:
            if name not in known:
                raise unknown(f"{self.backend} pass", name, known)
        whole_number("opt_level", self.opt_level, 0, 3)
        target_config(self.target, self.opt_level)


def target_config(target: str, opt_level: int) -> Mapping[str, Any]:
    """A target in the dictionary form that every TVM takes."""
    try:
        if target.lstrip().startswith("{"):
            config = dict(json.loads(target))
        else:
            kind, *options = target.split()
            config = {"kind": kind, **dict(o.lstrip("-").split("=", 1) for o in options)}
    except (ValueError, AttributeError):
        raise UsageError(f"the target {target!r} is not like 'llvm' or 'llvm -mcpu=NAME'") from None
    if config.get("kind") != "llvm":
        raise unknown("target kind", config.get("kind"), ["llvm"])
    for name, value in config.items():
        if isinstance(value, str) and name in ("mattr", "keys", "cl-opt"):
            config[name] = value.split(",")
        elif isinstance(value, str) and value.isdigit():
            config[name] = int(value)
    return config if opt_level == 3 else config | {"opt-level": opt_level}
