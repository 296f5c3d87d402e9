"""Count the trees of `rules` anew: `python -m relay_gym.agents.goals.counting`.

Witnesses were steered to where passes fire, so they hold few near misses. Motifs that are fitted to
training episodes at random, and judged by TVM, supply those.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relay_gym.agents.goals.motifs import Draft, Fitter, draw_motif
from relay_gym.agents.goals.rules import FED, Forecast, Traits, Tree, hiding, replay, save_trees
from relay_gym.compilers.backends.relax.passes import EFFECT_PASSES
from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect
from relay_gym.envs.build.witnesses import Witness, shipped
from relay_gym.graph.construction import Construction, get_vocabulary
from relay_gym.graph.ir import Array, Node

TRIALS = 4000
_LEAST_GAIN, _LEAST_CASES = 1.5, 3


class Case(NamedTuple):
    """One operation: the passes that were tried, that rewrite it, and that rewrite a feeder."""

    traits: Traits
    tried: tuple[str, ...]
    rewriting: frozenset[str]
    feeding: frozenset[str]


def witnessed(witnesses: Iterable[Witness]) -> Iterator[Case]:
    """Each operation of each prefix."""
    for number, witness in enumerate(witnesses):
        nodes = hiding(number % 4, [node for node, _ in replay(witness, len(witness.actions))])
        prefixes = (_cases(nodes[:n], EFFECT_PASSES, e) for n, e in enumerate(witness.effects))
        yield from dict.fromkeys(case for prefix in prefixes for case in prefix)


def tried(count: int) -> Iterator[Case]:
    """The operations of so many training episodes, with a motif for each wanted effect."""
    env, vocabulary, rng = GoalBuildEnv(), get_vocabulary("all-v1"), random.Random(0)
    fitter = Fitter(Actions(vocabulary.operators, ()), rng)
    for seed in range(count):
        env.reset(seed=seed)
        draft = Draft(Construction(vocabulary, 6, env.graph))
        for effect in rng.sample(env.goal.wanted, min(2, len(env.goal.wanted))):
            draft = fitter.fit(draft, draw_motif(effect, rng))
        with contextlib.suppress(CompilerError):
            found = effects(draft.construction.graph(), passes=env.goal.passes)
            nodes = hiding(seed % 2 * len(env.graph.nodes), draft.nodes)
            yield from _cases(nodes, tuple(env.goal.passes), found)


def count_trees(cases: Sequence[Case]) -> dict[str, Tree]:
    values, columns = [], []
    for column in zip(*(case.traits for case in cases), strict=True):
        numbers: dict[object, int] = {}
        columns.append([numbers.setdefault(value, len(numbers)) for value in column])
        values.append(list(numbers))
    table, trees = np.array([*columns, columns[0]], np.int16), {}
    for name in EFFECT_PASSES:
        table[FED] = [name in case.feeding for case in cases]
        known = np.array([name in case.tried for case in cases])
        labels = np.array([name in case.rewriting for case in cases], float)[known]
        trees[name] = _grow(table[:, known], labels, [*values, [0, 1]], float(labels.mean()))
    return trees


def _cases(nodes: Sequence[Node], passes: tuple[str, ...], found: Collection[Effect]) -> list[Case]:
    """An effect does not say which operation with its operator was rewritten, so all count."""
    forecast = Forecast(nodes)
    rewriting = [frozenset(name for name, op in found if op == node.op) for node in nodes]
    return [
        Case(
            forecast.traits(at),
            passes,
            rewriting[at],
            frozenset(name for feeder in forecast.feeders(at) for name in rewriting[feeder]),
        )
        for at in range(len(nodes))
    ]


def _grow(table: Array, labels: Array, values: Sequence[Sequence[object]], prior: float) -> Tree:
    """Split by the trait that explains most, with its values in the order of their rates."""
    count, total = len(labels), labels.sum()
    chance, best, split = float((total + 2 * prior) / (count + 2)), _LEAST_GAIN, None
    for position, column in enumerate(table if 0 < total < count else ()):
        sizes, hits = np.bincount(column), np.bincount(column, labels)
        seen = np.flatnonzero(sizes)
        order = seen[np.argsort((hits[seen] + 3 * chance) / (sizes[seen] + 3), kind="stable")]
        left, left_hits = sizes[order].cumsum()[:-1], hits[order].cumsum()[:-1]
        gains = left_hits**2 / left + (total - left_hits) ** 2 / (count - left) - total**2 / count
        gains -= 0.7 * len(seen) * chance * (1 - chance)  # What so many values explain by luck.
        gains[np.minimum(left, count - left) < _LEAST_CASES] = 0
        if len(gains) and gains.max() > best:
            best, cut = gains.max(), gains.argmax() + 1
            split = position, order[:cut] if 2 * left[cut - 1] < count else order[cut:]
    if split is None:
        return round(chance, 3)
    position, chosen = split
    yes = np.isin(table[position], chosen)
    branches = [_grow(table[:, part], labels[part], values, chance) for part in (yes, ~yes)]
    named = [values[position][number] for number in chosen]
    return [FED if position == len(table) - 1 else position, named, *branches]


if __name__ == "__main__":
    _known = list(witnessed(shipped("train").witnesses))
    save_trees(count_trees(_known))  # Motifs are cut out by these.
    save_trees(count_trees([*_known, *tried(TRIALS)]))
