"""A benchmark: a URI and a way to load what it names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from relay_gym.core.errors import UsageError
from relay_gym.graph.ir import Graph

Loader = Callable[[], Any]


class _Source(Protocol):
    def benchmark(self, name: str, /) -> Benchmark: ...


class Benchmark:
    """What an episode is about. Benchmarks with the same URI are equal.

    A benchmark is small and immutable. It does not keep its content, so a long list of them costs
    little; the 32 contents that were used last stay in memory.
    """

    def __init__(self, uri: str, loader: Loader, dataset: _Source | None = None) -> None:
        self.uri = uri
        self._loader = loader
        self._dataset = dataset

    def load(self) -> Any:
        """The content: a `Graph`, or for `tpugraphs://` a record of measurements."""
        return _load(self.uri, self._loader)

    @property
    def graph(self) -> Graph:
        """The content, which must be a `Graph`."""
        content = self.load()
        if not isinstance(content, Graph):
            raise UsageError(f"{self.uri} holds a {type(content).__name__}, not a Relay graph")
        return content

    def ivalidate(self, env: Any) -> Iterator[object]:
        """What `env.validate()` finds wrong, in the form in which CompilerGym asks for it."""
        if (error := env.validate()) is not None:
            yield error

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Benchmark) and self.uri == other.uri

    def __hash__(self) -> int:
        return hash(self.uri)

    def __str__(self) -> str:
        return self.uri

    def __repr__(self) -> str:
        return f"<Benchmark {self.uri}>"

    def __deepcopy__(self, memo: object) -> Benchmark:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._dataset is None:
            return Benchmark, (self.uri, self._loader)
        return self._dataset.benchmark, (self.uri,)


@dataclass(frozen=True)
class Call:
    """A loader that equals any other with the same parts, so that they share a cached content."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self) -> Any:
        return self.function(*self.arguments)


def constant(graph: Graph) -> Loader:
    """The loader of a graph that is already in memory."""
    return lambda: graph


@functools.lru_cache(maxsize=32)
def _load(uri: str, loader: Loader) -> Any:
    return loader()
