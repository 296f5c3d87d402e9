"""Goals: the effects that a graph should have and should not, and how one is drawn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from relay_gym.compilers.backends import get_backend
from relay_gym.compilers.backends.relax import RelaxBackend
from relay_gym.compilers.backends.running import effects
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.core.errors import UsageError, unknown, whole_number
from relay_gym.graph.ir import Graph

T = TypeVar("T")

Effect = tuple[str, str]
"""A pass, and an operator that it rewrites."""

MAX_LEVEL = 32
MAX_EFFECTS = MAX_LEVEL + MAX_LEVEL // 2
"""A goal holds at most this many, wanted and avoided together."""

PARTIAL_CREDIT = 0.1
"""What all the wanted effects are worth short of success, which is worth 1."""


class Goal(NamedTuple):
    wanted: tuple[Effect, ...]
    avoid: tuple[Effect, ...] = ()

    @classmethod
    def of(cls, given: Any, most: int = MAX_EFFECTS) -> Goal:
        """From a goal, or a dict like `info["goal"]`."""
        try:
            goal = given if isinstance(given, Goal) else cls(**given)
            wanted, avoid = (tuple(dict.fromkeys((p, op) for p, op in part)) for part in goal)
        except (TypeError, ValueError):
            raise UsageError(
                f'a goal is like {{"wanted": [[pass, operator], ...], "avoid": [...]}},'
                f" not {given!r:.80}"
            ) from None
        if not wanted or len(wanted + avoid) > most or {*wanted} & {*avoid}:
            raise UsageError(f"a goal has 1 to {most} distinct effects, at least one wanted")
        return cls(wanted, avoid)

    @property
    def passes(self) -> list[str]:
        return sorted({name for name, _ in self.wanted + self.avoid})

    def is_met(self, effects: frozenset[Effect]) -> bool:
        return effects.issuperset(self.wanted) and effects.isdisjoint(self.avoid)

    def progress(self, effects: frozenset[Effect]) -> float:
        """The share of the wanted effects, of which each effect to avoid takes away half."""
        share = len(effects.intersection(self.wanted)) / len(self.wanted)
        return PARTIAL_CREDIT * share * 0.5 ** len(effects.intersection(self.avoid))

    def share_met(self, effects: frozenset[Effect]) -> float:
        """From 0 to 1, which is success. An effect to avoid counts as one more that is missed."""
        missed = len(effects.intersection(self.avoid))
        return len(effects.intersection(self.wanted)) / (len(self.wanted) + missed)

    def found_in(
        self, graph: Graph, backend: str = "relax", limits: Limits | None = None
    ) -> frozenset[Effect]:
        """Its effects that the graph has, among others. TVM tries only passes that may matter."""
        operators = {node.op for node in graph.nodes}
        passes = sorted({name for name, op in self.wanted + self.avoid if op in operators})
        return effects_of(graph, backend, passes, limits)

    def as_dict(self) -> dict[str, list[list[str]]]:
        return {name: [list(each) for each in part] for name, part in self._asdict().items()}


def effects_of(
    graph: Graph,
    backend: str = "relax",
    passes: Sequence[str] | None = None,
    limits: Limits | None = None,
) -> frozenset[Effect]:
    """`relay_gym.effects`, without asking TVM about passes that have nothing to look at."""
    chosen = get_backend(backend)
    passes = chosen.effect_passes if passes is None else passes
    if isinstance(chosen, RelaxBackend):
        passes = [name for name in passes if chosen.may_fire(name, graph)]
    return frozenset(effects(graph, backend, passes, limits) if passes else ())


class Level(NamedTuple):
    """How goals are drawn."""

    operations: range
    """How many the witness adds to the starting graph."""
    spare: int
    """The budget is so many more."""
    wanted: range
    avoid: int
    """At most."""
    operators: tuple[str, ...] = ()
    """The only ones that the masks offer, if any are named."""
    most_effects: int = 8
    """The rows of the observation's goal."""
    most_operations: int = 8
    """No budget is larger, unless `max_ops` is set. A goal that the user gives has this one."""

    @property
    def is_numbered(self) -> bool:
        return self.most_effects == MAX_EFFECTS


LEVELS = {
    "easy": Level(
        range(1, 2),
        spare=0,
        wanted=range(1, 2),
        avoid=0,
        operators=(
            *("add", "multiply", "subtract", "exp", "tanh", "erf", "sigmoid", "nn.relu"),
            *("nn.softmax", "nn.dense", "nn.batch_flatten", "expand_dims"),
        ),
    ),
    "default": Level(range(2, 5), spare=1, wanted=range(2, 4), avoid=2),
    "hard": Level(range(5, 7), spare=0, wanted=range(6, 7), avoid=2),
}


def get_level(level: object) -> Level:
    """A named level, or the one that wants so many effects."""
    if not isinstance(level, str):
        count = whole_number("a numbered level", level, 1, MAX_LEVEL)
        wanted, avoid = range(count, count + 1), (count + 1) // 2
        return Level(range(1, count + 1), 0, wanted, avoid, (), MAX_EFFECTS, MAX_LEVEL)
    if level not in LEVELS:
        raise unknown("level", level, [*LEVELS, f"a number from 1 to {MAX_LEVEL}"])
    return LEVELS[level]


def draw_wanted(
    rng: np.random.Generator, count: int, first: Sequence[Effect], gained: Mapping[Effect, float]
) -> list[Effect]:
    """`first`, and more of `gained` by their weights, as far as there are `count`."""
    wanted, others = [*first], {effect: w for effect, w in gained.items() if effect not in first}
    while others and len(wanted) < count:
        # Another operator means more to build, and another pass more to know.
        passes, operators = {name for name, _ in wanted}, {op for _, op in wanted}
        weights = {
            e: w * (0.2 if e[1] in operators else 1) * (0.5 if e[0] in passes else 1)
            for e, w in others.items()
        }
        wanted += pick(rng, weights, 1)
        del others[wanted[-1]]
    return wanted


def draw_goal(
    rng: np.random.Generator, level: Level, wanted: Sequence[Effect], risks: Mapping[Effect, float]
) -> Goal:
    """The goal that wants these, and avoids some of `risks`, by their chances to come unbidden."""
    operators = {operator for _, operator in wanted}
    near = {effect: risk * (1 if effect[1] in operators else 0.2) for effect, risk in risks.items()}
    return Goal(tuple(sorted(wanted)), tuple(sorted(pick(rng, near, level.avoid))))


def pick(rng: np.random.Generator, weights: Mapping[T, float], count: int) -> Sequence[T]:
    """Up to `count` distinct keys, drawn by their weights."""
    keys = list(weights)
    clocks = -np.log(1 - rng.random(len(keys))) / np.fromiter(weights.values(), float, len(keys))
    return [keys[index] for index in np.argsort(clocks, kind="stable")[:count]]


def to_notes(goal: Goal) -> tuple[str, ...]:
    """A goal as entries of an episode's memory, which is how a state keeps one that was given."""
    return tuple("\t".join((kind, *e)) for kind, part in goal._asdict().items() for e in part)


def from_notes(memory: Iterable[str]) -> Goal | None:
    notes = [entry.split("\t") for entry in memory]
    parts = {kind: [note[1:] for note in notes if note[0] == kind] for kind in Goal._fields}
    return Goal.of(parts) if parts["wanted"] else None
