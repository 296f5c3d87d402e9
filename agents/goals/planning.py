"""Combine motifs into a graph that is likely to meet a goal within the budget. TVM is not asked."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

from relay_gym.agents.goals.motifs import Draft, Fitter, Part, draw_motif, lineage, offers
from relay_gym.agents.goals.rules import Forecast
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goals import Effect, Goal

Chances = Sequence[tuple[float, float]]
"""For each effect of a goal: that a graph has it, and that it will after a few more operations."""

_WIDTH = 5
_LEAST, _WAITING, _OPEN = 0.003, 0.03, 0.4
"""What a missing effect counts: at worst, with room for another try, and without its operator."""
_THRIFT = 0.97
"""An operation that is saved can mend a wrong guess."""


class Judge(Protocol):
    """It guesses the effects of the drafts for one goal."""

    sure: float
    """A draft with this chance of success is good enough."""

    def chances(self, drafts: Sequence[Draft]) -> Iterable[Chances]: ...

    def learn(self, draft: Draft, effects: Collection[Effect]) -> None:
        """Take in which of the goal's effects TVM has found in a draft."""


class Rules:
    """The judge of `heuristic` and `search`."""

    sure = 0.85

    def __init__(self, goal: Goal) -> None:
        self._effects, self._facts = goal.wanted + goal.avoid, dict[object, float]()

    def chances(self, drafts: Sequence[Draft]) -> Iterator[Chances]:
        for forecast in (Forecast(draft.nodes, self._facts) for draft in drafts):
            yield [(forecast.chance(effect), _WAITING) for effect in self._effects]

    def learn(self, draft: Draft, effects: Collection[Effect]) -> None:
        forecast = Forecast(draft.nodes, self._facts)
        for name, operator in self._effects:
            places, found = forecast.places(operator), (name, operator) in effects
            if found and places:
                places = [max(places, key=lambda at: forecast.chance_at(name, at))]
            for at in places:
                self._facts.update(dict.fromkeys(forecast.cases(name, at), float(found)))


class Drafts:
    """The graphs that have been thought of for one goal, and what a judge expects of each."""

    def __init__(
        self, start: Draft, goal: Goal, layout: Actions, rng: random.Random, judge: Judge
    ) -> None:
        self.start, self.goal, self._judge = start, goal, judge
        self._fitter, self._rng = Fitter(layout, rng), rng
        self._operators = {operator for _, operator in goal.wanted}
        self._drafts: dict[Any, Draft] = {start.steps: start}
        self._judged: dict[Any, tuple[Chances, float]] = {}

    def learn(self, draft: Draft, effects: Collection[Effect]) -> None:
        """Only the best drafts are judged again, so that the cost does not pile up."""
        best = [*self.ranked()[: 6 * _WIDTH], draft]
        self._drafts, self._judged = {self.start.steps: self.start}, {}
        self._judge.learn(draft, effects)
        self.keep(best)

    def advance(self, draft: Draft) -> None:
        """Keep only what begins with `draft`."""
        self.start, length = draft, len(draft.steps)
        self._drafts = {s: kept for s, kept in self._drafts.items() if s[:length] == draft.steps}

    def keep(self, drafts: Iterable[Draft]) -> None:
        """Add drafts and those that they extend."""
        for draft in (each for last in drafts for each in lineage(last, self.start)):
            self._drafts.setdefault(draft.steps, draft)

    def ranked(self) -> list[Draft]:
        """Those beyond the start, the most promising first."""
        longer = [draft for draft in self._drafts.values() if draft.steps != self.start.steps]
        return sorted(longer, key=self.promise, reverse=True)

    @property
    def best(self) -> Draft:
        return max(self._drafts.values(), key=self.promise)

    def promise(self, draft: Draft) -> float:
        """About the chance that it meets the goal, but never quite 0."""
        return self._opinion(draft)[1] * _THRIFT ** len(draft.steps)

    @property
    def is_sure(self) -> bool:
        return self._opinion(self.best)[1] > self._judge.sure

    @property
    def is_likely(self) -> bool:
        return self._opinion(self.best)[1] > _WAITING

    def expected(self, draft: Draft) -> frozenset[Effect]:
        """The goal's effects that a kept draft more likely has than not."""
        pairs = zip(self.goal.wanted + self.goal.avoid, self._opinion(draft)[0], strict=True)
        return frozenset(effect for effect, (chance, _) in pairs if chance > 0.5)

    def think(self, moves: int) -> None:
        """A beam search: so many moves on the best of each length, until a draft is sure."""
        first = len(self.start.steps)
        for length in range(first, first + self.start.construction.ops_left):
            if self.is_sure:
                return
            alike = [draft for draft in self._drafts.values() if len(draft.steps) == length]
            beam = _varied(sorted(alike, key=self._hope, reverse=True))
            self.keep([self._move(beam[turn % len(beam)]) for turn in range(moves * bool(beam))])

    def revise(self, moves: int) -> None:
        """Change one operation of the best drafts, or its place, and make the rest again."""
        if (beam := _varied(self.ranked())) and not self.is_sure:
            chosen = self._rng.choices(beam, [1 / (1 + at) for at in range(len(beam))], k=moves)
            self.keep([self._fitter.vary(draft, self.start) for draft in chosen])

    def _opinion(self, draft: Draft) -> tuple[Chances, float]:
        """All new drafts are judged at once."""
        if draft.steps not in self._judged:
            new = [each for steps, each in self._drafts.items() if steps not in self._judged]
            for each, chances in zip(new, self._judge.chances(new), strict=True):
                count = len(self.goal.wanted)
                met = [p if at < count else 1 - p for at, (p, _) in enumerate(chances)]
                self._judged[each.steps] = chances, math.prod(p + _LEAST for p in met)
        return self._judged[draft.steps]

    def _missing(self, draft: Draft) -> set[str]:
        return self._operators.difference(node.op for node in draft.nodes)

    def _hope(self, draft: Draft) -> float:
        """How well it may end, beside other drafts of its length."""
        missing, chances, built = self._missing(draft), self._opinion(draft)[0], draft.construction
        spare, count = built.ops_left - len(missing), len(self.goal.wanted)
        hope = math.prod(1.01 - now for now, _ in chances[count:]) * _LEAST ** (3 * max(-spare, 0))
        for (_, operator), (now, later) in zip(self.goal.wanted, chances, strict=False):
            least = _WAITING if spare > 0 else _LEAST
            hope *= _OPEN if operator in missing else max(now, min(later, _OPEN), least)
        return hope * _OPEN ** sum(not offers(draft, name) for name in missing)

    def _move(self, draft: Draft) -> Draft:
        """Mostly the motif of a missing effect; else a wanted operator, or any, on its own."""
        fitter, rng, wanted = self._fitter, self._rng, self.goal.wanted
        doubts = [1.05 - now for now, _ in self._opinion(draft)[0][: len(wanted)]]
        [effect], chance = rng.choices(wanted, doubts), rng.random()
        spare = draft.construction.ops_left - len(self._missing(draft))
        if spare < 1 or (len(self._operators) > 3 and rng.random() < 0.8):  # No room for others.
            known = self._operators.union(node.op for node in draft.nodes)
            motif = [part for part in draw_motif(effect, rng) if part.operator in known]
            own = [part for part in motif if part.operator == effect[1]][-1:]
            return fitter.fit(draft, motif if chance < 0.4 else own or [Part(effect[1])])
        if chance < 0.1:
            draft = fitter.adapt(draft, effect[1]) or draft
        if chance < 0.75:
            return fitter.fit(draft, draw_motif(effect, rng))
        if chance < 0.9:
            return fitter.fit(draft, [Part(effect[1])])
        draft = fitter.fit(draft, [Part(rng.choice(draft.construction.vocabulary.operators).name)])
        return fitter.fit(draft, draw_motif(effect, rng)) if chance < 0.95 else draft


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
