"""The user's program at each of the sizes that `--dim` lists, and its cheaper form."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from relay_gym.agents.rewriting.graphs import rewritten
from relay_gym.benchmarks import Benchmark, get_benchmark
from relay_gym.benchmarks.files import local_path
from relay_gym.commands._data import Data
from relay_gym.commands._shared import say, settings_of, split_names
from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.runtime.pool import LocalPool, current_pool
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.compilers.tuning.libraries import describe_dims
from relay_gym.compilers.tuning.preparing import prepared
from relay_gym.core.errors import UsageError
from relay_gym.graph.inputs import read_inputs
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.rules import cost
from relay_gym.graph.sizes import checked_dims, static

MAX_SIZES = 16
_REAL_GAIN = 1.2
"""In cost. Less comes of folding and fusing, which the kernels do anyway."""


class Program(NamedTuple):
    uri: str
    dims: dict[str, int]
    graph: Graph
    demands: tuple[str, ...]
    benchmark: Benchmark | None = None
    """A dataset's, if it is optimised as it stands."""
    rewrites: Mapping[str, int] = {}
    """How often each rule was applied to the user's graph."""

    @property
    def size(self) -> str:
        return describe_dims(self.dims)


def sizes_of(assignments: Sequence[str] | None) -> list[dict[str, int]]:
    """Each combination of the values of `--dim`."""
    listed: dict[str, dict[int, None]] = collections.defaultdict(dict)
    for assignment in assignments or ():
        name, equals, values = assignment.partition("=")
        for value in split_names(values) or [""]:
            listed[name][checked_dims(settings_of([name + equals + value]), None)[name]] = None
    if (count := math.prod(map(len, listed.values()))) > MAX_SIZES:
        raise UsageError(f"--dim lists {count} combinations, and a library holds {MAX_SIZES}")
    return [dict(zip(listed, each, strict=True)) for each in itertools.product(*listed.values())]


def read(
    name: str,
    sizes: Sequence[dict[str, int]],
    inputs: Path | None,
    run_python: bool,
    centring: bool,
) -> list[Program]:
    if isinstance(pool := current_pool(), LocalPool):
        pool.start(get_backend("relax"))  # TVM loads while the program does.
    data = Data(sizes[0], read_inputs(inputs) if inputs else None, run_python)
    if not ((path := local_path(name)).is_file() or data.dims or run_python):
        benchmark = get_benchmark(name)
        graph, demands = prepared(data.given_to(benchmark.graph), centring)
        own = benchmark if graph is benchmark.graph else None
        return [Program(benchmark.uri, {}, graph, demands, own)]
    source = data.source(path, Limits())
    loaded, programs = [], []
    for dims in sizes:
        if len(sizes) > 1:
            say(f"reading {describe_dims(dims)}")
        loaded.append(dataclasses.replace(source, dims={**source.dims, **dims}).read())
    for dims, one in zip(sizes, loaded, strict=True):
        arrays = _fitted(data.arrays or {}, one.graph, [other.graph for other in loaded])
        one = Data(dims, arrays).bound(one)
        one.require_sizes()
        programs.append(Program(path.as_uri(), dims, *prepared(one.graph, centring)))
    _warn_of_missing_weights(programs[0].graph)
    return programs


def cheaper(program: Program, seconds: float, seed: int) -> Program | None:
    """The program after rewriting, if that gains enough to be worth compiling."""
    graph = static(program.graph)
    given = {value.name for value in graph.parameters if value.data is None}  # No work is free.
    graph = graph.with_values(v._replace(kind="input") for v in graph.parameters if v.name in given)
    better, moves = rewritten(graph, seconds, seed)
    if not moves or cost(graph) < _REAL_GAIN * cost(better):
        return None
    restored = (value._replace(kind="parameter") for value in better.inputs if value.name in given)
    rules = collections.Counter(move.rule for move in moves)
    return program._replace(graph=better.with_values(restored), benchmark=None, rewrites=rules)


def _fitted(arrays: Mapping[str, Array], graph: Graph, sizes: Sequence[Graph]) -> dict[str, Array]:
    """The user's data for a graph, cut or repeated along each axis in which the sizes differ."""
    fitted = dict(arrays)
    for place, value in enumerate(graph.inputs):
        for name in {value.name, f"arr_{place}"} & arrays.keys():
            for axis, size in enumerate(value.shape[: arrays[name].ndim]):
                if arrays[name].size and any(g.inputs[place].shape[axis] != size for g in sizes):
                    fitted[name] = fitted[name].take(range(size), axis, mode="wrap")
    return fitted


def _warn_of_missing_weights(graph: Graph) -> None:
    weights = (
        node.inputs[1] for node in graph.nodes if node.op.startswith(("nn.conv", "nn.dense"))
    )
    if unknown := [value for value in weights if value.kind != "result" and value.data is None]:
        say(
            f"notice: weights such as %{unknown[0].name} have no values, so they stay arguments and"
            " cannot be folded or repacked at compile time. `relay_gym.save` keeps their values."
        )
