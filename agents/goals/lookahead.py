"""An agent that plans: a policy and motifs suggest graphs, and the predictor chooses among them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from relay_gym.agents.goals.baselines import Heuristic, outline
from relay_gym.agents.goals.motifs import Draft
from relay_gym.agents.goals.network import PlanningNetwork
from relay_gym.agents.goals.planning import Chances, Drafts
from relay_gym.agents.goals.predictor import COLUMNS, Outline, Predictor
from relay_gym.agents.goals.rules import UNKNOWN_PASS
from relay_gym.agents.learning.networks import NetworkAgent, one_torch_thread, stacked
from relay_gym.compilers.runtime.calls import calls_left
from relay_gym.compilers.runtime.tasks import CompilerError
from relay_gym.envs.base import Mask, Observation, ResetNeeded
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.goal_observation import GoalObserver, whole_numbers
from relay_gym.envs.build.goals import LEVELS, Effect, Goal
from relay_gym.graph.construction import Construction
from relay_gym.graph.ir import Array
from relay_gym.wrappers.forking import Env

_MOVES, _REVISIONS, _ROLLOUTS, _ROUNDS = 60, 30, 16, 4
_CERTAIN = 200.0
"""The odds of what TVM has confirmed."""


class Foresight:
    """The predictor as a judge."""

    sure = 0.9

    def __init__(self, predictor: Predictor, goal: Goal) -> None:
        self._predictor, self._effects = predictor, goal.wanted + goal.avoid
        self._operators = np.array([operator for _, operator in self._effects])
        self._columns = [COLUMNS.get(name, 0) for name, _ in self._effects]
        self._unknown = [name not in COLUMNS for name, _ in self._effects]
        self._outlines: dict[object, Outline] = {}
        self._told: dict[object, Collection[Effect]] = {}
        self._factors: dict[int, dict[object, float]] = {}
        """For each effect that it has got wrong: what mends the odds of operations like those."""

    def chances(self, drafts: Sequence[Draft]) -> Iterator[Chances]:
        for draft, odds in zip(drafts, self._odds(drafts), strict=True):
            for column, factors in self._factors.items():
                for at in np.flatnonzero(odds[:, 0, column]).tolist():
                    odds[at, 0, column] *= factors.get(_setting(self._outline(draft), at), 1)
            chances = 1 - 1 / (1 + odds.sum(0).T)
            if draft.steps in self._told:
                chances[:, 0] = [effect in self._told[draft.steps] for effect in self._effects]
            yield chances.tolist()

    def learn(self, draft: Draft, effects: Collection[Effect]) -> None:
        self._told[draft.steps] = effects
        for column, odds in enumerate(self._odds([draft])[0, :, 0].T):
            is_found, total = self._effects[column] in effects, odds.sum()
            if total and (total < 4 if is_found else total > 1 / 4):
                factor = (_CERTAIN if is_found else 1 / _CERTAIN) / total
                for at in np.flatnonzero(odds).tolist():
                    setting = _setting(self._outline(draft), at)
                    self._factors.setdefault(column, {})[setting] = factor

    def _odds(self, drafts: Sequence[Draft]) -> Array:
        """(drafts, operations, now or later, the goal's effects)"""
        odds: Array = self._predictor([*map(self._outline, drafts)]).numpy()[..., self._columns]
        odds[..., self._unknown] = UNKNOWN_PASS
        size = odds.shape[1]
        names = np.array([[*(node.op for node in d.nodes), *["?"] * size][:size] for d in drafts])
        return odds * (names[:, :, None, None] == self._operators)  # type: ignore[no-any-return]

    def _outline(self, draft: Draft) -> Outline:
        if draft.steps not in self._outlines:
            before = self._outline(draft.parent) if draft.parent else Outline()
            self._outlines[draft.steps] = before.grown(draft.nodes)
        return self._outlines[draft.steps]


def _setting(outline: Outline, at: int) -> object:
    """What the predictor reads of an operation and of its neighbours."""
    around = ((kind, a + b - at) for kind, a, b in outline.links if at in (a, b))
    neighbours = sorted((kind, to > at, outline.nodes[to].op) for kind, to in around if kind < 2)
    return outline.words[at].tobytes(), *neighbours


class Lookahead(Heuristic):
    """It shows TVM its best plans, in up to `calls` calls, before it plays one.

    That needs the real graph. In any environment but `env` it goes by observations alone.
    """

    def __init__(self, env: Env, seed: int, network: PlanningNetwork, calls: int = 0) -> None:
        super().__init__(env, seed)
        self._network, self._noise = network, np.random.default_rng(seed)
        self._env: Any = env.unwrapped
        self._calls, self._is_real = calls, False
        self._planned: tuple[bytes, Sequence[int]] = b"", ()

    def __call__(self, observation: Observation, mask: Mask) -> int:
        """Where its plan does not fit what it sees, the policy alone decides."""
        operator, _, position, _ = whole_numbers(observation)["choice"]
        situation = b"".join(observation[name].tobytes() for name in ("goal", "operators", "edges"))
        if not operator:
            with torch.no_grad(), one_torch_thread():
                self._planned = situation, self._next_operation(observation)
        seen_then, step = self._planned
        if seen_then == situation and operator in (0, step[0]):
            repeating = np.flatnonzero(observation["repeats"]).tolist() * (len(step) == 1)
            for action in [*step[1 + position if operator else 0 :][:1], *repeating]:
                if mask[action]:
                    return int(action)
        return NetworkAgent(self._network)(observation, mask)

    def _begin(self, shown: Construction, goal: Goal) -> Drafts:
        self._is_real = False
        with contextlib.suppress(ResetNeeded):
            real = Construction(self._vocabulary, self._env.operations_left, self._env.graph)
            if self._calls and self._env.goal == goal and outline(real) == outline(shown):
                shown, self._is_real = real, True
        judge = Foresight(self._network.predictor, goal)
        return Drafts(Draft(shown), goal, self._layout, self._rng, judge)

    def _think(self, drafts: Drafts, effort: float) -> None:
        """Each round searches, and then checks. The policy helps with the short goals only."""
        if self._is_real and drafts.start.steps:  # Playing tells it nothing that checking has not.
            return
        budget, left = drafts.start.construction.ops_left, calls_left()
        calls = self._is_real * min(self._calls, self._calls if left is None else left - budget - 1)
        is_short = len(drafts.goal.wanted) <= LEVELS["hard"].wanted[-1]
        checked: set[object] = {()}
        for turn in range(math.ceil(effort * _ROUNDS)):
            if is_short and not drafts.is_sure:
                drafts.keep(self._rollouts(drafts))
            if turn % 2 == 0:
                drafts.think(_MOVES)
            for _ in range(1 + budget // 2):
                drafts.revise(_REVISIONS)
                best = drafts.best
                if len(checked) <= calls and best.steps not in checked and drafts.is_likely:
                    checked.add(best.steps)
                    drafts.learn(best, self._found_in(best, drafts.goal))
                if drafts.is_sure and (drafts.best.steps in checked or len(checked) > calls):
                    return

    def _found_in(self, draft: Draft, goal: Goal) -> Collection[Effect]:
        try:
            return goal.found_in(draft.construction.graph(), self._env.pipeline.backend)
        except CompilerError:
            return ()

    def _rollouts(self, drafts: Drafts) -> list[Draft]:
        """The first takes the policy's best actions, and the others sample them."""
        live = all_ = [
            _Dream(drafts, self._env.blank_observer(), self._layout) for _ in range(_ROLLOUTS)
        ]
        while live:
            observations, masks = zip(*[dream.look() for dream in live], strict=True)
            logits = self._network(stacked(observations))[0].numpy()
            for dream, row, mask in zip(live, logits, masks, strict=True):
                scores = row + (dream is not all_[0]) * self._noise.gumbel(size=len(row))
                dream.take(int(np.where(mask, scores, -np.inf).argmax()))
            live = [dream for dream in live if dream.construction.choice is not None]
        return [dream.draft for dream in all_]


class _Dream:
    """An episode in the agent's head, in which the predictor stands in for TVM."""

    def __init__(self, drafts: Drafts, observer: GoalObserver, layout: Actions) -> None:
        self._drafts, self._observer, self._layout = drafts, observer, layout
        self.draft = drafts.start
        self.construction = self.draft.construction.copy()
        self._step: tuple[int, ...] = ()
        self._answers: list[tuple[str, Any]] = []

    def look(self) -> tuple[Observation, Mask]:
        built, step = self.construction, self._step
        if not step:
            self._observer.show_graph(built)
            effects = self._drafts.expected(self.draft)
            self._observer.show_goal(self._drafts.goal, effects, built.possible)
        seen, mask = (
            self._observer.observe(built, built.choice),
            self._layout.offer(built.choice)[1],
        )
        like: Sequence[int] = next((s for s in self.draft.steps[::-1] if s[:1] == step[:1]), ())
        for action in like[len(step) :][:1]:
            seen["repeats"][action] = mask[action]
        return seen, mask

    def take(self, action: int) -> None:
        [(choice, option, node)] = self._layout.replay(self.construction, [action])
        self._step += (action,)
        self._answers.append((choice.name, option))
        if node:
            steps = (*self.draft.steps, self._step)
            self.draft = Draft(self.construction.copy(), steps, self.draft, self._answers[1:])
            self._drafts.keep([self.draft])
            self._step, self._answers = (), []
