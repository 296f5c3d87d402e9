"""Combine motifs into a graph that is likely to meet a goal within the budget. TVM is not asked."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Iterator
from typing import Any

from relay_gym.agents.goals.motifs import Draft, Fitter, Part, draw_motif
from relay_gym.agents.goals.rules import Forecast
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect, Goal

_WIDTH = 5
_ABSENT, _WAITING = 0.01, 0.03
"""What a missing effect counts, without its operator in the graph and with it."""
THRIFT = 0.97
"""An operation that is saved can mend a wrong guess."""
_SURE = 0.85


class Drafts:
    """The graphs that have been thought of for one goal, and what is known about their effects."""

    def __init__(self, start: Draft, goal: Goal, layout: Actions, rng: random.Random) -> None:
        self.start, self.goal = start, goal
        self._fitter, self._rng = Fitter(layout, rng), rng
        self._facts: dict[object, float] = {}
        self._drafts: dict[Any, tuple[Draft, Forecast]] = {}
        self._promises: dict[Any, float] = {}
        self.keep(start)

    def learn(self, draft: Draft, effects: Collection[Effect]) -> None:
        """Take in which of the goal's effects TVM has found in a draft."""
        forecast = Forecast(draft.nodes, self._facts)
        for name, operator in self.goal.wanted + self.goal.avoid:
            places, found = forecast.places(operator), (name, operator) in effects
            if found and places:
                places = [max(places, key=lambda at: forecast.chance_at(name, at))]
            for at in places:
                self._facts.update(dict.fromkeys(forecast.cases(name, at), float(found)))
        self._promises.clear()

    def advance(self, draft: Draft) -> None:
        """Keep only what begins with `draft`."""
        self.start, length = draft, len(draft.steps)
        self._drafts = {s: kept for s, kept in self._drafts.items() if s[:length] == draft.steps}

    def has(self, draft: Draft) -> bool:
        return draft.steps in self._drafts and self._drafts[draft.steps][0] is draft

    def ranked(self) -> list[Draft]:
        """Those beyond the start, the most promising first."""
        longer = [draft for draft, _ in self._drafts.values() if draft.steps != self.start.steps]
        return sorted(longer, key=self.promise, reverse=True)

    def promise(self, draft: Draft) -> float:
        """About the chance that it meets the goal, but never quite 0."""
        if draft.steps not in self._promises:
            forecast = self._drafts[draft.steps][1]
            chances = [
                max(forecast.chance(effect), _WAITING if forecast.places(effect[1]) else _ABSENT)
                for effect in self.goal.wanted
            ]
            chances += [max(1 - forecast.chance(effect), _ABSENT) for effect in self.goal.avoid]
            self._promises[draft.steps] = math.prod(chances) * THRIFT ** len(draft.steps)
        return self._promises[draft.steps]

    @property
    def is_sure(self) -> bool:
        """Whether the best draft is as good as sure to meet the goal."""
        return any(
            self.promise(best) > _SURE * THRIFT ** len(best.steps) for best in self.ranked()[:1]
        )

    def expected(self, draft: Draft) -> frozenset[Effect]:
        """The goal's effects that a draft more likely has than not."""
        forecast = Forecast(draft.nodes, self._facts)
        return frozenset(e for e in self.goal.wanted + self.goal.avoid if forecast.chance(e) > 0.5)

    def think(self, moves: int, doubting: bool = False) -> None:
        """Try so many moves on the best of each length. A sure one ends it, unless `doubting`."""
        first = len(self.start.steps)
        for length in range(first, first + self.start.construction.ops_left):
            if not doubting and self.is_sure:
                return
            ranked = self.ranked()
            beam = _varied([d for d in [self.start, *ranked] if len(d.steps) == length])
            for turn in range(moves if beam else 0):
                self.keep(self._move(beam[turn % len(beam)]))

    def _move(self, draft: Draft) -> Draft:
        """Mostly the motif of a missing effect; else a wanted operator, or any, on its own."""
        forecast, rng, wanted = self._drafts[draft.steps][1], self._rng, self.goal.wanted
        [effect] = rng.choices(wanted, [1.05 - forecast.chance(effect) for effect in wanted])
        chance, operators = rng.random(), draft.construction.vocabulary.operators
        if chance < 0.1:
            draft = self._fitter.adapt(draft, effect[1]) or draft
        if chance < 0.75:
            return self._fitter.fit(draft, draw_motif(effect, rng))
        if chance < 0.9:
            return self._fitter.fit(draft, [Part(effect[1])])
        draft = self._fitter.fit(draft, [Part(rng.choice(operators).name)])
        return self._fitter.fit(draft, draw_motif(effect, rng)) if chance < 0.95 else draft

    def keep(self, last: Draft) -> None:
        """Add a draft and those that it extends."""
        for draft in lineage(last):
            if draft.steps in self._drafts:
                return
            self._drafts[draft.steps] = draft, Forecast(draft.nodes, self._facts)


def lineage(draft: Draft | None) -> Iterator[Draft]:
    """The draft, and each shorter one that it extends."""
    while draft is not None:
        yield draft
        draft = draft.parent


def _varied(drafts: list[Draft]) -> list[Draft]:
    """The first few that differ in their operators or their wiring."""
    found: dict[object, Draft] = {}
    for draft in drafts:
        added = draft.nodes[len(draft.nodes) - len(draft.steps) :]
        found.setdefault(
            tuple((node.op, *(v.id for v in node.inputs[:1])) for node in added), draft
        )
        if len(found) == _WIDTH:
            break
    return list(found.values())
