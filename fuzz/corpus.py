"""The programs that a campaign mutates: the user's, and those that reached new code."""

from __future__ import annotations

import math
import random
import threading
import warnings
from collections.abc import Iterable, Sequence

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.relax.backend import without_weights
from relay_gym.core.errors import Error, Notice, UsageError
from relay_gym.core.storage import PathLike
from relay_gym.fuzz.mutation import Mutator
from relay_gym.fuzz.store import Kept, Store
from relay_gym.fuzz.suite import fault_beside, programs_in
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.ir import Graph
from relay_gym.graph.text import load

_FRESH_SHARE = 0.25
"""New graphs keep coming, and make up more than this while few are kept."""
_MERIT_OF_A_SEED = 30.0


class Corpus:
    """A program is drawn by the log of its merit, and less with each mutant that it has had."""

    def __init__(
        self, store: Store, opset: str, backends: Sequence[str], seeds: Iterable[Kept] = ()
    ) -> None:
        self._store, self._vocabulary, self._backends = store, get_vocabulary(opset), backends
        self._kept = store.kept()
        self._mutants = [0] * len(self._kept)
        tried = {kept.graph for kept in self._kept}
        self._untried = [seed for seed in seeds if seed.graph not in tried][::-1]
        self._triggered: set[tuple[str, ...]] = set()
        self._lock = threading.Lock()

    def draw(self, rng: random.Random) -> tuple[Graph, Pipeline | None] | None:
        """Each seed as it is, and then mutants. None leaves the draw to another source."""
        with self._lock:
            if self._untried:
                self._keep(seed := self._untried.pop())
                return seed.graph, self._usable(seed.pipeline)
            if rng.random() < max(_FRESH_SHARE, 1 / (1 + len(self._kept) / 8)):
                return None
            weights = [
                math.log1p(kept.merit) / (1 + mutants)
                for kept, mutants in zip(self._kept, self._mutants, strict=True)
            ]
            [index] = rng.choices(range(len(weights)), weights)
            self._mutants[index] += 1
        graph, pipeline, _ = self._kept[index]
        mutator = Mutator(self._vocabulary, rng, lambda: rng.choice(self._kept).graph)
        pipeline, change = self._usable(pipeline), rng.random()
        if pipeline is None or change < 0.3:
            return mutator.graph(graph), None
        if change < 0.6:
            return mutator.graph(graph), pipeline
        return mutator.graph(graph) if change < 0.8 else graph, mutator.pipeline(pipeline)

    def offer(
        self, graph: Graph, pipeline: Pipeline, sites: int | None, triggered: tuple[str, ...]
    ) -> None:
        """Keep it if it was the first to reach some `sites`.

        Without coverage, keep it if it was the first to trigger its set of passes.
        """
        with self._lock:
            if merit := triggered not in self._triggered if sites is None else sites:
                self._keep(Kept(graph, pipeline, float(merit)))
            self._triggered.add(triggered)

    def _keep(self, kept: Kept) -> None:
        self._store.add_kept(kept)
        self._kept.append(kept)
        self._mutants.append(0)

    def _usable(self, pipeline: Pipeline | None) -> Pipeline | None:
        return pipeline if pipeline and pipeline.backend in self._backends else None


def read_seeds(path: PathLike) -> list[Kept]:
    """The programs in a file or a folder, without the data of their weights.

    A reproducer comes with its pipeline. A file that cannot be read is left out, with a notice.
    """
    seeds, errors = {}, []
    for file in programs_in([path]):
        try:
            graph, fault = without_weights(load(file)), fault_beside(file)
        except Error as error:
            errors.append(str(error) if str(file) in str(error) else f"{file}: {error}")
        else:
            if graph.nodes:
                seeds[graph] = Kept(graph, fault.pipeline if fault else None, _MERIT_OF_A_SEED)
    if not seeds:
        raise UsageError(": ".join([f"the corpus {path} has no program to mutate", *errors[:1]]))
    for message in errors:
        warnings.warn(f"left out of the corpus: {message}", Notice, stacklevel=1)
    return list(seeds.values())
