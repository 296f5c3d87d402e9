"""Witnesses: graphs whose effects are known after each operation, and the episodes cut from them.

The first operations of a witness are an episode's starting graph, and some of the next solve it.
A witness belongs to the split of its first operation, so no starting graph is in two splits.
"""

from __future__ import annotations

import functools
import itertools
import json
import lzma
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relay_gym.core.errors import FormatError
from relay_gym.core.storage import PathLike, storage_errors, write_file
from relay_gym.envs.build.goals import Effect, Goal, Level, draw_goal, pick
from relay_gym.graph.ir import Graph

SHIPPED = Path(__file__).with_name("witnesses.json.xz")
VERSION = 1

_LEAST_RISK = 0.1
_ATTEMPTS = 200


class Witness(NamedTuple):
    split: str
    operators: tuple[str, ...]
    actions: tuple[tuple[int, ...], ...]
    """Those of each operation."""
    effects: tuple[frozenset[Effect], ...]
    """Of the graph before the first operation, and then after each."""


class Episode(NamedTuple):
    """The starting graph has `start` operations of the witness, and that with `end` solves it."""

    witness: Witness
    start: int
    end: int
    goal: Goal

    @property
    def solution(self) -> list[int]:
        return [action for step in self.witness.actions[self.start : self.end] for action in step]


def split_of(first: Graph) -> str:
    """The split of the witnesses that begin with this graph."""
    return {8: "valid", 9: "test"}.get(int(first.structural_hash, 16) % 10, "train")


class Witnesses:
    """Some witnesses, from which episodes are drawn.

    A draw takes a pass uniformly, and then a place where a witness gains one of its effects, the
    rare ones more often than they occur. So rare effects and every pass matter.
    Witnesses that are `grafted` extend a starting graph, to which none of their operations belongs.
    """

    def __init__(self, witnesses: Iterable[Witness], grafted: bool = False) -> None:
        self.witnesses, self._grafted = list(witnesses), grafted
        self.counts = Counter(effect for each in self.witnesses for effect in each.effects[-1])
        uses = Counter(name for each in self.witnesses for name in set(each.operators))
        self._risks: dict[str, dict[Effect, float]] = defaultdict(dict)
        for effect, count in sorted(self.counts.items()):
            if (risk := count / max(uses[effect[1]], count)) >= _LEAST_RISK:
                self._risks[effect[1]][effect] = risk
        self._per_pass = Counter(name for name, _ in self.counts.elements())
        self._places: dict[Level, dict[str, dict[Effect, list[tuple[Witness, int]]]]] = {}

    def draw(
        self, rng: np.random.Generator, level: Level, known: Witnesses | None = None
    ) -> Episode | None:
        """An episode, if the level admits any. `known` tell what is rare and what is a risk."""
        places, known = self._places_for(level), known or self
        for _ in range(_ATTEMPTS if places else 0):
            effects = places[sorted(places)[rng.integers(len(places))]]
            weights = {e: len(at) / (1 + known.counts[e]) ** 0.3 for e, at in effects.items()}
            [first] = pick(rng, weights, 1)
            witness, end = effects[first][rng.integers(len(effects[first]))]
            added = level.operations[rng.integers(len(level.operations))]
            start = 0 if self._grafted else max(end - added, 1)
            before, after = witness.effects[start], witness.effects[end]
            gained = {effect: known._rarity(effect) for effect in sorted(after - before)}
            risks = {
                effect: risk
                for name in witness.operators[:end]
                for effect, risk in known._risks.get(name, {}).items()
                if effect not in before and effect not in after
            }
            if first in gained and (goal := draw_goal(rng, level, first, gained, risks)):
                return Episode(witness, start, end, goal)
        return None

    def _rarity(self, effect: Effect) -> float:
        return 1 / math.sqrt(1 + self._per_pass[effect[0]])

    def _places_for(self, level: Level) -> dict[str, dict[Effect, list[tuple[Witness, int]]]]:
        if level not in self._places:
            places: dict[str, dict[Effect, list[tuple[Witness, int]]]] = {}
            for witness in self.witnesses:
                for end in range(level.operations[0] + (not self._grafted), len(witness.effects)):
                    added = witness.operators[end - 1]
                    for effect in sorted(witness.effects[end] - witness.effects[end - 1]):
                        if not level.operators or added == effect[1] in level.operators:
                            found = places.setdefault(effect[0], {}).setdefault(effect, [])
                            found.append((witness, end))
            self._places[level] = places
        return self._places[level]


@functools.cache
def shipped(split: str) -> Witnesses:
    """The witnesses of GraphBuild-v1."""
    return Witnesses(each for each in _shipped() if each.split == split)


@functools.cache
def _shipped() -> list[Witness]:
    return load_witnesses(SHIPPED)


def save_witnesses(path: PathLike, witnesses: Sequence[Witness]) -> None:
    """JSON under xz. Each operation lists the effects that it brings or ends, by their numbers."""
    table = sorted({effect for each in witnesses for found in each.effects for effect in found})
    number = {effect: index for index, effect in enumerate(table)}
    rows = [
        [
            *each[:3],
            [sorted(map(number.__getitem__, a ^ b)) for a, b in itertools.pairwise(each.effects)],
        ]
        for each in witnesses
    ]
    record = {"format": "witnesses", "version": VERSION, "effects": table, "witnesses": rows}
    write_file(path, lzma.compress(json.dumps(record, separators=(",", ":")).encode()))


def load_witnesses(path: PathLike) -> list[Witness]:
    with storage_errors("read", path):
        content = Path(path).read_bytes()
    try:
        record = json.loads(lzma.decompress(content))
        if record["version"] != VERSION:
            raise ValueError(f"it has version {record['version']}, and not {VERSION}")
        table = [(name, op) for name, op in record["effects"]]
        witnesses = []
        for split, operators, actions, changes in record["witnesses"]:
            changed = (frozenset(map(table.__getitem__, numbers)) for numbers in changes)
            effects = tuple(
                itertools.accumulate(changed, operator.xor, initial=frozenset[Effect]())
            )
            witnesses.append(Witness(split, tuple(operators), tuple(map(tuple, actions)), effects))
    except (lzma.LZMAError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{path} holds no witnesses: {error}") from None
    return witnesses
