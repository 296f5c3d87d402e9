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
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relay_gym.core.errors import FormatError
from relay_gym.core.storage import PathLike, storage_errors, write_file
from relay_gym.envs.build.goals import Effect, Goal, Level, draw_goal, draw_wanted, pick
from relay_gym.graph.ir import Graph

SHORT = Path(__file__).with_name("witnesses.json.xz")
"""Random graphs, for the named levels."""
TIGHT = SHORT.with_name("tight-witnesses.json.xz")
"""Graphs with many effects for their length, for the numbered levels."""
VERSION = 2

_LEAST_RISK = 0.1
_ATTEMPTS, _TIGHT_ATTEMPTS = 200, 2000


class Witness(NamedTuple):
    split: str
    operators: tuple[str, ...]
    actions: tuple[tuple[int, ...], ...]
    """Those of each operation."""
    effects: tuple[frozenset[Effect], ...]
    """Of the graph before the first operation, and then after each."""
    touched: tuple[frozenset[Effect], ...]
    """Likewise, the operators of which a pass leaves a call out, if only in tidying up.

    The named levels choose the starting graph and the budget by these, and stored episodes rely
    on that.
    """


_Places = tuple[dict[Effect, list[tuple[Witness, int]]], dict[Effect, float]]
"""For the effects of one pass: the lengths at which witnesses gain each, and its weight."""


class Episode(NamedTuple):
    """The starting graph has `start` operations of the witness, and that with `end` solves it."""

    witness: Witness
    start: int
    end: int
    goal: Goal

    @property
    def solution(self) -> list[int]:
        return [action for step in self.witness.actions[self.start : self.end] for action in step]

    def lesson(self) -> Iterable[tuple[tuple[int, ...], frozenset[Effect]]]:
        """The actions of each operation of the solution and of finishing, after these effects."""
        steps = [*self.witness.actions[self.start : self.end], (0,)]
        return zip(steps, self.witness.effects[self.start :], strict=False)

    @property
    def group(self) -> str:
        """The same for the episodes of one witness."""
        return f"{zlib.crc32(repr(self.witness.actions).encode()):08x}"


def split_of(first: Graph) -> str:
    """The split of the witnesses that begin with this graph."""
    return {8: "valid", 9: "test"}.get(int(first.structural_hash, 16) % 10, "train")


class Witnesses:
    """Some witnesses, from which episodes are drawn.

    Witnesses that are `grafted` extend a starting graph, to which none of their operations belongs.
    """

    def __init__(self, witnesses: Iterable[Witness], grafted: bool = False) -> None:
        self.witnesses, self._grafted = list(witnesses), grafted
        self.counts = Counter(effect for each in self.witnesses for effect in each.effects[-1])
        self._touches = Counter(effect for each in self.witnesses for effect in each.touched[-1])
        uses = Counter(name for each in self.witnesses for name in set(each.operators))
        self._risks: dict[str, dict[Effect, float]] = defaultdict(dict)
        for effect, count in sorted(self._touches.items()):
            if (risk := count / max(uses[effect[1]], count)) >= _LEAST_RISK:
                self._risks[effect[1]][effect] = risk
        self._per_pass = Counter(name for name, _ in self._touches.elements())
        self._places: dict[Level, list[_Places]] = {}

    def draw(self, rng: np.random.Generator, level: Level) -> Episode | None:
        """An episode of a named level, if there is any. Rarely, its goal wants nothing.

        A draw takes a pass uniformly, and then a place where a witness gains one of its effects,
        the rare ones more often than they occur. So rare effects and every pass matter.
        """
        known, passes = shipped("train"), self._places_for(level)
        for _ in range(_ATTEMPTS if passes else 0):
            places, weights = passes[rng.integers(len(passes))]
            [first] = pick(rng, weights, 1)
            witness, end = places[first][rng.integers(len(places[first]))]
            added = level.operations[rng.integers(len(level.operations))]
            start = 0 if self._grafted else max(end - added, 1)
            before, after = witness.touched[start], witness.touched[end]
            if first not in before:
                wanted = draw_wanted(rng, level.wanted[-1], [first], known._rated(after - before))
                if len(wanted) in level.wanted:
                    risks = known._risks_of(witness.operators[:end], before | after)
                    goal = draw_goal(rng, level, wanted, risks)
                    return known._without_bystanders(rng, Episode(witness, start, end, goal))
        return None

    def draw_tight(self, rng: np.random.Generator, level: Level, unseen: bool) -> Episode | None:
        """An episode of a numbered level. Its goal names each operator that the witness adds.

        With `unseen`, no training witness has all the effects that it wants.
        """
        known, count = shipped("train"), level.wanted[0]
        longest = max(6, 14 - count)  # A short goal may begin later in its witness.
        for _ in range(_TIGHT_ATTEMPTS):
            witness = self.witnesses[rng.integers(len(self.witnesses))]
            start = 1 + int(rng.integers(min(longest, len(witness.actions))))
            before = witness.effects[start]
            ends = (n for n, each in enumerate(witness.effects) if len(each - before) >= count)
            end = next((n for n in ends if n > start), start)
            gained = known._rated(witness.effects[end] - before)
            named = [
                pick(rng, {e: weight for e, weight in gained.items() if e[1] == name}, 1)
                for name in dict.fromkeys(witness.operators[start:end])
            ]
            if end - start in level.operations and all(named):
                wanted = draw_wanted(rng, count, [effect for [effect] in named], gained)
                holders = (_training_holders()[effect] for effect in wanted)
                if not unseen or count == 1 or not functools.reduce(operator.and_, holders):
                    risks = known._near_misses(witness, start, end)
                    avoid = tuple(sorted(pick(rng, risks, level.avoid)))
                    return Episode(witness, start, end, Goal(tuple(sorted(wanted)), avoid))
        return None

    def _near_misses(self, witness: Witness, start: int, end: int) -> dict[Effect, float]:
        """Effects that the witness lacks, weighted by how easily its operators would bring them.

        Most telling is a pass that must rewrite some operators, and spare others.
        """
        had = witness.effects[start] | witness.effects[end]
        passes, added = {name for name, _ in had}, witness.operators[start:end]
        return {
            e: risk**2 * (1 if e[0] in passes else 0.02) * (1 if e[1] in added else 0.3)
            for e, risk in self._risks_of(witness.operators[:end], had).items()
            if self.counts[e]
        }

    def _without_bystanders(self, rng: np.random.Generator, episode: Episode) -> Episode:
        """Its goal with real effects of the witness in place of those that are only touched."""
        witness, start, end, goal = episode
        before, after = witness.effects[start], witness.effects[end]
        real = [effect for effect in goal.wanted if effect in after and effect not in before]
        if len(real) < len(goal.wanted):
            real = draw_wanted(rng, len(goal.wanted), real, self._rated(after - before))
        avoid = (e for e in goal.avoid if self.counts[e] and e not in before and e not in after)
        return episode._replace(goal=Goal(tuple(sorted(real)), tuple(avoid)))

    def _rated(self, effects: Iterable[Effect]) -> dict[Effect, float]:
        """Each with a weight that favours the rare passes."""
        return {e: 1 / math.sqrt(1 + self._per_pass[e[0]]) for e in sorted(effects)}

    def _risks_of(self, operators: Iterable[str], but: frozenset[Effect]) -> dict[Effect, float]:
        risks = (each for name in operators for each in self._risks.get(name, {}).items())
        return {effect: risk for effect, risk in risks if effect not in but}

    def _places_for(self, level: Level) -> list[_Places]:
        if level not in self._places:
            passes: dict[str, dict[Effect, list[tuple[Witness, int]]]] = defaultdict(dict)
            for witness in self.witnesses:
                for end in range(level.operations[0] + (not self._grafted), len(witness.touched)):
                    added = witness.operators[end - 1]
                    for effect in sorted(witness.touched[end] - witness.touched[end - 1]):
                        if not level.operators or added == effect[1] in level.operators:
                            passes[effect[0]].setdefault(effect, []).append((witness, end))
            known = shipped("train")._touches
            self._places[level] = [
                (places, {e: len(at) / (1 + known[e]) ** 0.3 for e, at in places.items()})
                for _, places in sorted(passes.items())
            ]
        return self._places[level]


@functools.cache
def shipped(split: str, path: Path = SHORT) -> Witnesses:
    """The witnesses of GraphBuild-v1."""
    return Witnesses(each for each in _shipped(path) if each.split == split)


@functools.cache
def _shipped(path: Path) -> list[Witness]:
    return load_witnesses(path)


@functools.cache
def _training_holders() -> Mapping[Effect, int]:
    """For each effect, a bit for each training witness that ever has it."""
    holders: dict[Effect, int] = defaultdict(int)
    for number, each in enumerate(shipped("train").witnesses + shipped("train", TIGHT).witnesses):
        for effect in frozenset().union(*each.effects):
            holders[effect] |= 1 << number
    return holders


def save_witnesses(path: PathLike, witnesses: Sequence[Witness]) -> None:
    """JSON under xz. Each operation lists the effects that it brings or ends, by their numbers."""
    stages = [found for each in witnesses for found in each.effects + each.touched]
    table = sorted(frozenset().union(*stages))
    number = {effect: index for index, effect in enumerate(table)}

    def changes(stages: Sequence[frozenset[Effect]]) -> list[list[int]]:
        return [sorted(map(number.__getitem__, a ^ b)) for a, b in itertools.pairwise(stages)]

    rows = [[*each[:3], changes(each.effects), changes(each.touched)] for each in witnesses]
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

        def stages(changes: Iterable[Iterable[int]]) -> tuple[frozenset[Effect], ...]:
            changed = (frozenset(map(table.__getitem__, numbers)) for numbers in changes)
            return tuple(itertools.accumulate(changed, operator.xor, initial=frozenset[Effect]()))

        return [
            Witness(split, tuple(names), tuple(map(tuple, actions)), stages(real), stages(touched))
            for split, names, actions, real, touched in record["witnesses"]
        ]
    except (lzma.LZMAError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"{path} holds no witnesses: {error}") from None
