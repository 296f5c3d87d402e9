"""The options that say what a program runs on."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from relay_gym.commands._shared import settings_of
from relay_gym.core.errors import UsageError

if TYPE_CHECKING:
    from relay_gym.compilers.loading import Loaded, Source
    from relay_gym.compilers.runtime.tasks import Limits
    from relay_gym.graph.ir import Array, Graph

Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=N", help="An unknown size, such as batch=4; else it is 2."),
]
Inputs = Annotated[
    Path | None, typer.Option("--inputs", help="An .npz file of your own data, by input name.")
]
RunPython = Annotated[
    bool, typer.Option("--run-python", help="Read TVMScript, which runs it: trust the file first.")
]


class Data(NamedTuple):
    """The sizes from `--dim`, the arrays from `--inputs`, and `--run-python`."""

    dims: dict[str, int]
    arrays: dict[str, Array] | None
    run_python: bool = False

    @classmethod
    def from_options(
        cls, dims: list[str] | None, inputs: Path | None, run_python: bool = False
    ) -> Data:
        from relay_gym.graph.inputs import read_inputs
        from relay_gym.graph.sizes import checked_dims

        sizes = checked_dims(settings_of(dims), None)
        return cls(sizes, read_inputs(inputs) if inputs else None, run_python)

    def source(self, path: Path, limits: Limits) -> Source:
        from relay_gym.compilers.loading import source_of

        return source_of(path, self.dims, self.run_python, limits, self.arrays)

    def read(self, path: Path, limits: Limits) -> Loaded:
        """The program in a file of any kind, with these sizes and arrays."""
        return self.bound(self.source(path, limits).read())

    def bound(self, loaded: Loaded) -> Loaded:
        """A program that was read at `dims`, with the arrays."""
        graph = self.given_to(loaded.graph)
        shown = {name for value in graph.inputs if value.data is not None for name in value.symbols}
        return loaded._replace(graph=graph, guessed=[n for n in loaded.guessed if n not in shown])

    def given_to(self, graph: Graph) -> Graph:
        """The graph, which was read at `dims`, with the arrays."""
        from relay_gym.graph.inputs import with_inputs

        graph = with_inputs(graph, self.arrays)
        for name, size in self.dims.items():
            if graph.dims.get(name, size) != size:
                raise UsageError(
                    f"--dim has {name}={size}, but in --inputs it is {graph.dims[name]}"
                )
        return graph
