"""An agent that thinks ahead: a network drafts whole graphs, and another chooses among them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from relay_gym.agents.goals.baselines import MOVES, Heuristic
from relay_gym.agents.goals.motifs import Draft
from relay_gym.agents.goals.planning import THRIFT, Drafts
from relay_gym.agents.goals.predictor import Predictor, Question
from relay_gym.agents.learning.networks import NetworkAgent, one_torch_thread, stacked
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goal_observation import GoalObserver, whole_numbers
from relay_gym.envs.build.goals import Effect
from relay_gym.wrappers.forking import Env

_SAY_OF_RULES = 0.25
"""The power of their promise, beside the predictor's chance. The two err in different places."""


class Effort(NamedTuple):
    """In each round the network drafts, and then motifs are tried, until the predictor is sure."""

    rounds: int = 6
    drafts: int = 24
    moves: int = MOVES
    shortlist: int = 32
    """The rules show the predictor so many drafts at a time."""
    sure: float = 0.98


_USUAL = Effort()


class Lookahead(Heuristic):
    """Like the heuristic, it sees observations and masks alone, and never asks TVM."""

    def __init__(
        self, env: Env, seed: int, network: nn.Module, predictor: Predictor, effort: Effort = _USUAL
    ) -> None:
        super().__init__(env, seed)
        self._predictor, self._effort = predictor, effort
        self.weighed: list[tuple[Question, Sequence[Sequence[int]]]] = []
        """The drafts of its latest choice, the best first, each with the steps that it adds."""
        self._network, self._noise = network, np.random.default_rng(seed)
        self._new_observer = env.get_wrapper_attr("blank_observer")
        self._favourites: list[Draft] = []
        self._planned: tuple[bytes, Sequence[int]] = b"", ()

    def __call__(self, observation: Observation, mask: Mask) -> int:
        """Where its plan does not fit what it sees, the network alone decides."""
        operator, _, position, _ = whole_numbers(observation)["choice"]
        situation = b"".join(observation[name].tobytes() for name in ("goal", "operators", "edges"))
        if not operator:
            self._planned = situation, self._next_operation(observation)
        seen_then, step = self._planned
        if seen_then == situation and operator in (0, step[0]):
            repeating = np.flatnonzero(observation["repeats"]).tolist() * (len(step) == 1)
            for action in [*step[1 + position if operator else 0 :][:1], *repeating]:
                if mask[action]:
                    return int(action)
        return NetworkAgent(self._network)(observation, mask)

    def _choose(self, drafts: Drafts, effects: frozenset[Effect] | None) -> Draft:
        start = drafts.start
        found: dict[object, tuple[float, Draft]] = {}

        def question(draft: Draft) -> Question:
            return Question(draft.nodes, drafts.goal, len(start.nodes), effects)

        def worth(chance: float, draft: Draft) -> float:
            return float(
                chance * drafts.promise(draft) ** _SAY_OF_RULES * THRIFT ** len(draft.steps)
            )

        with torch.no_grad(), one_torch_thread():
            for batch in self._proposals(drafts, found):
                new = {draft.steps: draft for draft in batch if draft.steps not in found}
                chances = self._predictor.chances([*map(question, new.values())]) if new else []
                found |= zip(new, zip(chances, new.values(), strict=True), strict=True)
                ranked = sorted(found.values(), key=lambda pair: -worth(*pair))
                if ranked[0][0] > self._effort.sure:
                    break
        self.weighed = [(question(d), d.steps[len(start.steps) :]) for _, d in ranked]
        self._favourites = [draft for _, draft in ranked[: self._effort.shortlist]]
        return ranked[0][1]

    def _proposals(self, drafts: Drafts, weighed: Container[object]) -> Iterator[list[Draft]]:
        """Those of the last choice that are still open come first."""

        def shortlist() -> list[Draft]:
            return [d for d in drafts.ranked() if d.steps not in weighed][: self._effort.shortlist]

        yield [drafts.start, *filter(drafts.has, self._favourites)]
        for _ in range(self._effort.rounds):
            for draft in (imagined := self._imagined(drafts)):
                drafts.keep(draft)
            yield [*imagined, *shortlist()]
            drafts.think(self._effort.moves, doubting=True)
            yield shortlist()

    def _imagined(self, drafts: Drafts) -> list[Draft]:
        """The first takes the network's best actions, and the others sample them."""
        live = dreams = [
            _Dream(drafts, self._new_observer(), self._layout, min(number, 1))
            for number in range(self._effort.drafts)
        ]
        while live:
            observations, masks = zip(*(dream.look() for dream in live), strict=True)
            logits = self._network(stacked(observations))[0].numpy()
            for dream, row, mask in zip(live, logits, masks, strict=True):
                scores = row + dream.temperature * self._noise.gumbel(size=len(row))
                dream.take(int(np.where(mask, scores, -np.inf).argmax()))
            live = [dream for dream in live if dream.construction.choice is not None]
        return [dream.draft for dream in dreams]


class _Dream:
    """An episode in the agent's head, in which the rules stand in for TVM."""

    def __init__(
        self, drafts: Drafts, observer: GoalObserver, layout: Actions, temperature: float
    ) -> None:
        self._drafts, self._observer, self._layout = drafts, observer, layout
        self.draft, self.temperature = drafts.start, temperature
        self.construction = self.draft.construction.copy()
        self._step: tuple[int, ...] = ()
        self._show()

    def look(self) -> tuple[Observation, Mask]:
        choice, step = self.construction.choice, self._step
        seen, mask = (
            self._observer.observe(self.construction, choice),
            self._layout.offer(choice)[1],
        )
        like: Sequence[int] = next((s for s in self.draft.steps[::-1] if s[:1] == step[:1]), ())
        for action in like[len(step) :][:1]:
            seen["repeats"][action] = mask[action]
        return seen, mask

    def take(self, action: int) -> None:
        assert self.construction.choice is not None
        self._step += (action,)
        if self.construction.take(self._layout.option(self.construction.choice, action)):
            steps, self._step = (*self.draft.steps, self._step), ()
            self.draft = Draft(self.construction.copy(), steps, self.draft)
            self._show()

    def _show(self) -> None:
        self._observer.show_graph(self.construction)
        effects = self._drafts.expected(self.draft)
        self._observer.show_goal(self._drafts.goal, effects, self.construction.possible)
