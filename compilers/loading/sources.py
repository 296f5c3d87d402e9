"""A program as its user wrote it, and the graph that is read from it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from shlex import quote
from typing import Any, ClassVar, NamedTuple

from relay_gym.compilers.loading.lifting import ask, task
from relay_gym.compilers.runtime.tasks import Limits, Task, Verdict
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.core.storage import PathLike
from relay_gym.graph import text
from relay_gym.graph.ir import Graph
from relay_gym.graph.sizes import DEFAULT_SIZE, checked_dims


class Loaded(NamedTuple):
    graph: Graph
    source: Source
    guessed: Collection[str] = ()
    """The unknown sizes that nobody gave, and that have the default."""

    def require_sizes(self) -> None:
        """A library holds for one size, which a default would pick behind the user's back."""
        if self.guessed:
            raise UsageError(f"{self.source.path} has unknown sizes: {how_to_give(self.guessed)}")


def how_to_give(sizes: Collection[str]) -> str:
    return "give them with " + " ".join(f"--dim {quote(f'{name}=N')}" for name in sizes)


@dataclass(frozen=True)
class Source:
    """A file of Relay text, which is a graph already. Other kinds of files refine this."""

    path: PathLike
    dims: Mapping[str, int]
    limits: Limits | None
    is_built_at_its_sizes: ClassVar[bool] = False
    """Whether TVM is told the unknown sizes when it gets the user's own module."""

    def read(self) -> Loaded:
        graph = text.load(self.path, self.dims)
        unsaid = [name for name, size in graph.dims.items() if size == DEFAULT_SIZE]
        return Loaded(graph, self, [name for name in unsaid if name not in self.dims])

    def execution(self, graph: Graph) -> Task | None:
        """What stands in for `Checker.execute` of its graph, but for the arguments of that."""
        return None

    def misread(self) -> tuple[str, str] | None:
        """The operator and the node whose meaning TVM's importer changes, if there is one."""
        return None


@dataclass(frozen=True)
class Script(Source):
    """TVMScript. It is Python, so each use gets a worker of its own."""

    code: str

    def read(self) -> Loaded:
        outcome = ask("from_script:imported", self.limits, True, **self._arguments())
        if outcome.verdict is Verdict.UNSUPPORTED:
            raise text.UnsupportedConstruct(f"{self.path}: {outcome.message}")
        if outcome.verdict is not Verdict.OK:
            why = f"{outcome.message:.1000}"
            raise FormatError(f"{self.path} is not TVMScript that this TVM reads: {why}")
        graph, names = outcome.value
        checked_dims(self.dims, names)
        return Loaded(graph, self, [name for name in names if name not in self.dims])

    def execution(self, graph: Graph) -> Task:
        return task("own_modules:execute_script", self.limits, True, **self._arguments())

    def _arguments(self) -> dict[str, Any]:
        return {"text": self.code, "dims": self.dims, "default": DEFAULT_SIZE}
