"""Choose what a campaign tries next, from nothing but what it has seen itself."""

from __future__ import annotations

import random
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from relay_gym.compilers.backends import Pipeline, get_backend
from relay_gym.compilers.backends.running import host_cpu
from relay_gym.compilers.oracle.probing import probe
from relay_gym.compilers.oracle.signatures import family
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.core.errors import UsageError
from relay_gym.fuzz.corpus import Corpus
from relay_gym.fuzz.editing import edited
from relay_gym.fuzz.pipelines import widened
from relay_gym.graph.builder import free_attrs, main_results
from relay_gym.graph.generators import GENERATORS, generate, generator_for
from relay_gym.graph.generators.symbols import with_unknown_sizes
from relay_gym.graph.ir import FLOATS, Graph, Node
from relay_gym.graph.operators import Operator, get_opset
from relay_gym.graph.operators.sets import DEFAULT_BOUNDS

Sampler = Callable[[int], tuple[Graph, Pipeline | None]]
"""Gives a graph for a seed, and perhaps its pipeline. It is called from several threads."""

_SIZES = (3, 4, 6, 8, 12, 16, 32)
_OPTIMISED_SHARE = 0.3
_SYMBOLIC_SHARE = 0.2
_RETRIED_SHARE = 0.1
"""The chance that an operation or a pass stays although its like has always failed."""


class Trial(NamedTuple):
    graph: Graph
    pipeline: Pipeline
    seed: int
    triggered: tuple[str, ...]
    """The passes that rewrite the graph."""


class Explorer:
    """Varies sizes, operators, passes and targets, and steers in two ways.

    It returns to the operators of graphs that triggered a rare pass. And it leaves out
    operations like those that have always failed, and passes that would fail as they did before,
    since one fault hides all others in its graph.
    On `all-v1` it also draws from every pass and variant, and hides sizes from the compiler.
    """

    def __init__(
        self,
        source: str | Sampler,
        opset: str,
        backends: Sequence[str],
        seed: int,
        limits: Limits,
        corpus: Corpus | None = None,
    ) -> None:
        """`source` is the name of a generator, or a sampler. A `corpus` gives mutants too."""
        self.corpus = corpus
        self._source = generator_for(source, opset) if isinstance(source, str) else source
        self._backends, self._seed, self._limits = backends, seed, limits
        self._operators = list(get_opset(opset))
        self._dtypes: list[object] = [FLOATS, ("float32",), ("float32",), (*FLOATS, "int32")]
        if opset in DEFAULT_BOUNDS:
            self._dtypes += [DEFAULT_BOUNDS[opset]["dtypes"]] * 2
        self._wide = "all-v1" in map(str.strip, opset.split(","))
        self._lock = threading.Lock()
        self._trials = 0
        self._triggers: Counter[str] = Counter()
        self._triggering: dict[str, deque[list[str]]] = defaultdict(lambda: deque(maxlen=32))
        self._failures: Counter[object] = Counter()
        self._successes: Counter[object] = Counter()
        self._errors: set[object] = set()

    def draw(self, index: int) -> Trial:
        rng = random.Random(f"{self._seed}/{index}")
        if self.corpus and (mutant := self.corpus.draw(rng)):
            graph, pipeline = mutant
        elif isinstance(self._source, str):
            graph, pipeline = self._generated(self._source, rng), None
        else:
            graph, pipeline = self._source(rng.getrandbits(31))
        backend = pipeline.backend if pipeline else rng.choice(self._backends)
        graph = self._without_known_failures(graph, backend, rng)
        if self._wide and rng.random() < _SYMBOLIC_SHARE:
            graph = with_unknown_sizes(graph, rng.choice((1, 1, 2)), rng.getrandbits(31))
        triggered, errors = probe(graph, backend, self._watched(backend), self._limits)
        if pipeline is None:
            pipeline = self._around_errors(self._pipeline(backend, triggered, rng), errors, rng)
            if rng.random() < 0.2:  # With no value hidden, no later step can mask a wrong one.
                every = tuple(value for node in graph.nodes for value in main_results(node))
                graph = replace(graph, outputs=every)
        return Trial(graph, pipeline, rng.getrandbits(20), triggered)

    def learn(self, trial: Trial, suspects: Iterable[str] | None) -> None:
        """Take note of a trial. `suspects` are the operators of the reduced case, if it failed."""
        families, backend = {family(op) for op in suspects or ()}, trial.pipeline.backend
        nodes = [n for n in trial.graph.nodes if suspects is None or family(n.op) in families]
        with self._lock:
            counts = self._successes if suspects is None else self._failures
            counts.update({trait for node in nodes for trait in _traits(node, backend)})
            self._trials += 1
            self._triggers.update(trial.triggered)
            for name in trial.triggered:
                self._triggering[name].append([node.op for node in trial.graph.nodes])

    def _generated(self, generator: str, rng: random.Random) -> Graph:
        while True:
            size = min(rng.choice(_SIZES), GENERATORS[generator].default_ops)
            bounds = {
                "dim": rng.choice((2, 3, 4, 4, 6, 9)),
                "rank": rng.choice((2, 3, 4, 5, 5)),
                "dtypes": rng.choice(self._dtypes),
            }
            opset, seed = self._some_operators(rng), rng.getrandbits(31)
            try:
                samples = generate(generator, opset=opset, max_ops=size, seed=seed, bounds=bounds)
                if not (sample := next(samples)).error:
                    return sample.graph
            except UsageError:  # These operators make no graph within these bounds.
                if opset == self._operators and bounds["rank"] == 5:
                    raise

    def _some_operators(self, rng: random.Random) -> list[Operator]:
        """Few operators at a time meet in patterns that a draw from all would rarely make."""
        if rng.random() < 0.2:
            return self._operators
        chosen = [op.name for op in rng.choices(self._operators, k=rng.choice((1, 2, 3, 6)))]
        with self._lock:
            if self._triggers and rng.random() < 0.6:
                rarity = [1 / count for count in self._triggers.values()]
                [name] = rng.choices(list(self._triggers), rarity)
                earlier = rng.choice(self._triggering[name])
                chosen = chosen[: rng.randint(0, 2)] + rng.choices(earlier, k=4)
        return [op for op in self._operators if op.name in chosen] or self._operators

    def _without_known_failures(self, graph: Graph, backend: str, rng: random.Random) -> Graph:
        def fails(node: Node) -> bool:
            traits = _traits(node, backend)
            return any(self._failures[t] >= 2 + 3 * self._successes[t] for t in traits)

        doomed = [position for position, node in enumerate(graph.nodes) if fails(node)]
        if doomed and rng.random() < _RETRIED_SHARE:
            doomed.remove(rng.choice(doomed))
        return edited(graph, cut=set(doomed)) if 0 < len(doomed) < len(graph.nodes) else graph

    def _around_errors(
        self, pipeline: Pipeline, errors: Mapping[str, str], rng: random.Random
    ) -> Pipeline:
        """A pass with a new error is tried alone. One with an old error would hide the others."""
        with self._lock:
            for error in errors.items():
                if (pipeline.backend, error) not in self._errors:
                    self._errors.add((pipeline.backend, error))
                    return replace(pipeline, passes=error[:1])
        if errors and rng.random() > _RETRIED_SHARE:
            sound = (name for name in pipeline.passes if name.partition(":")[0] not in errors)
            return replace(pipeline, passes=tuple(sound))
        return pipeline

    def _watched(self, backend: str) -> tuple[str, ...]:
        """The passes of which a campaign asks whether they rewrite a graph."""
        chosen = get_backend(backend)
        return chosen.effect_passes if self._wide else chosen.rewarded_passes

    def _pipeline(self, backend: str, triggered: Sequence[str], rng: random.Random) -> Pipeline:
        """Rarely triggered passes mostly come first, before others change what they look for."""
        offered, rewarded = get_backend(backend).passes, self._watched(backend)
        offered += tuple(name for name in triggered if name not in offered)

        def share(name: str) -> float:
            return self._triggers[name] / (self._trials + 1) if name in rewarded else 1

        def chance(name: str) -> float:
            return max(0.9 - share(name), 0.3) if name in triggered else max(0.5 - share(name), 0.1)

        passes = [name for name in offered if rng.random() < chance(name)]
        rng.shuffle(passes)
        if rng.random() < 0.7:
            passes.sort(key=share)
        if self._wide:
            passes = widened(get_backend(backend), passes, rng)
        target = "llvm"
        if rng.random() < 0.3:
            target += f" -mcpu={host_cpu(backend)}"
        return Pipeline(backend, tuple(passes), target, 3 * (rng.random() < _OPTIMISED_SHARE))


def _traits(node: Node, backend: str) -> list[object]:
    """What a failure of one operator may hinge on: its dtype, or one attribute."""
    return [
        (backend, family(node.op), *trait)
        for trait in [("dtype", node.dtype), *free_attrs(node).items()]
    ]
