"""Four ways to generate graphs. Each is a seeded, endless iterator of samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from relay_gym.core.errors import UsageError, look_up, whole_number
from relay_gym.graph.choices import Bounds
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.generators.base import Generator, Sample
from relay_gym.graph.generators.constrained import ConstrainedGenerator
from relay_gym.graph.generators.graphfuzz import GraphFuzzGenerator
from relay_gym.graph.generators.symbols import with_unknown_sizes
from relay_gym.graph.generators.unconstrained import RandomGenerator
from relay_gym.graph.generators.untidy import UntidyGenerator
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import Operator
from relay_gym.graph.sizes import MAX_SYMBOLS

__all__ = ["GENERATORS", "Sample", "generate", "generate_graph", "generator_for"]

GENERATORS: dict[str, type[Generator]] = {
    "constrained": ConstrainedGenerator,
    "random": RandomGenerator,
    "graphfuzz": GraphFuzzGenerator,
    "untidy": UntidyGenerator,
}


def generator_for(generator: str, opset: str | Iterable[str | Operator]) -> str:
    """On the set `all-v1`, `constrained` stands for `untidy`."""
    return "untidy" if (generator, opset) == ("constrained", "all-v1") else generator


def generate(
    generator: str = "constrained",
    *,
    opset: str | Iterable[str | Operator] = "all",
    max_ops: int | None = None,
    seed: int = 0,
    bounds: Bounds | dict[str, Any] | None = None,
    model: str | None = None,
    symbols: int = 0,
) -> Iterator[Sample]:
    """An endless run of samples, the same in every process.

    `max_ops` is 32 by default, or 2 for `random`. `model` is the topology of `graphfuzz`:
    "ws", the default, or "rn". Up to `symbols` sizes of each graph are marked as unknown.
    """
    kind = look_up("generator", generator_for(generator, opset), GENERATORS)
    if model is not None and kind is not GraphFuzzGenerator:
        raise UsageError(f"only the graphfuzz generator has a model, and {generator} has none")
    size = whole_number("max_ops", kind.default_ops if max_ops is None else max_ops, 1, 100_000)
    options = {} if model is None else {"model": model}
    samples = kind(get_vocabulary(opset, bounds), size, whole_number("seed", seed, 0), **options)
    if not (most := whole_number("symbols", symbols, 0, MAX_SYMBOLS)):
        return samples
    return (
        sample if sample.error else Sample(with_unknown_sizes(sample.graph, most, seed + index))
        for index, sample in enumerate(samples)
    )


def generate_graph(generator: str, index: int, opset: str = "all") -> Graph:
    """Graph `index` of a generator's dataset: the first well-typed sample under that seed."""
    samples = generate(generator, opset=opset, seed=index)
    return next(sample.graph for sample in samples if not sample.error)
