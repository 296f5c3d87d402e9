"""An agent that thinks ahead: a network drafts whole graphs, and the rules choose among them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from relay_gym.agents.goals.baselines import Heuristic
from relay_gym.agents.goals.motifs import Draft
from relay_gym.agents.goals.planning import Drafts
from relay_gym.agents.goals.rollouts import best_action, stacked
from relay_gym.agents.policy import one_torch_thread
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goal_observation import GoalObserver, whole_numbers
from relay_gym.wrappers.forking import Env

_DRAFTS = 24
_TRUST, _TRUST_IN_FIRST = 1.5, 3.0
"""The network's drafts meet the goal more often than fitted motifs that look as good."""


class Lookahead(Heuristic):
    """Like the heuristic, it sees observations and masks alone, and never asks TVM.

    It falls back on motifs where none of the network's drafts looks sure.
    """

    def __init__(self, env: Env, seed: int, network: nn.Module) -> None:
        super().__init__(env, seed)
        self._network, self._noise = network, np.random.default_rng(seed)
        self._new_observer = env.get_wrapper_attr("blank_observer")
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
        return best_action(self._network, observation, mask)

    def _think(self, drafts: Drafts) -> None:
        if not drafts.is_sure:
            with torch.no_grad(), one_torch_thread():
                for number, draft in enumerate(self._imagined(drafts)):
                    drafts.keep(draft, _TRUST if number else _TRUST_IN_FIRST)
        super()._think(drafts)

    def _imagined(self, drafts: Drafts) -> list[Draft]:
        """The first takes the network's best actions, and the others sample them."""
        live = dreams = [
            _Dream(drafts, self._new_observer(), self._layout, min(number, 1))
            for number in range(_DRAFTS)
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
