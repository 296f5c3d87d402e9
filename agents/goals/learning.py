"""How the agent of GraphBuild-v1 learns: by imitation in hindsight, and then by search and PPO.

A witness is a random graph, and so a perfect demonstration for the effects that it happens to
have. The policy first imitates those. Then it plays, and where it fails it tries again on forks.
PPO moves it towards the better tries, and where none succeeds it is shown the witness. All along,
the predictor learns the witnesses' effects.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from relay_gym.agents.build import SHOWCASE_FILES, showcase
from relay_gym.agents.goals import pretrained
from relay_gym.agents.goals.cases import draw_cases, teach, training_witnesses
from relay_gym.agents.goals.lookahead import Lookahead
from relay_gym.agents.goals.network import PlanningNetwork
from relay_gym.agents.learning.networks import sampler
from relay_gym.agents.learning.ppo import Example, update
from relay_gym.agents.learning.rollouts import Move, Rollout, play
from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.recipe import PPO, Recipe, Round
from relay_gym.agents.runs import Settings
from relay_gym.benchmarks import get_dataset
from relay_gym.envs.build import GoalBuildEnv

IMITATION_SHARE, MOST_IMITATION = 0.7, 1_000_000
"""Imitation takes this share of a run's steps, up to so many. It has then learned what it can."""
IMITATION_RATE, PPO_RATE = 2e-3, 3e-4
DEMONSTRATIONS = 256
LEAST_LESSONS, LESSONS = 20_000, 240_000
"""The predictor sees a graph for each step, up to so many. With fewer it is of no use."""
TRIES = 6
WITNESS_WEIGHT = 0.3
_PPO = PPO(batch_size=512, ent_coef=0.003, vf_coef=0.1, max_grad_norm=1.0)

_VARIANTS: Sequence[dict[str, Any]] = [
    *[{}] * 10,
    *[{"reward": "success"}] * 2,
    *[{"level": "hard"}] * 3,
    {"level": "easy"},
]
"""Goals come from these environments in turn, as far as the run's options leave that open."""


def learn(settings: Settings, policy: ScoringPolicy, steps: int) -> Iterator[Round]:
    """Go on from `steps`. Each round's randomness depends only on the seed and the steps."""
    network: Any = policy.network
    goals = _Goals(settings)
    imitation = min(IMITATION_SHARE * settings.steps, MOST_IMITATION)
    while steps < settings.steps:
        rng = np.random.default_rng([settings.seed, steps])
        if steps < imitation:
            starts = goals.draw(rng, DEMONSTRATIONS)
            examples = [each for start in starts for each in _demonstration(start, 1)]
            play(sampler(network, rng), played := goals.draw(rng, 2))  # For the learning curve.
            taken, done = len(examples), steps / imitation
            rate, epochs = IMITATION_RATE * min(0.1 + 20 * done, 1.05 - done), 1
        else:
            examples, played, taken = _explore(network, goals.draw(rng, settings.n_envs), rng)
            done = (steps - imitation) / (settings.steps - imitation)
            rate, epochs = PPO_RATE * (1.05 - done), 2
        ppo = dataclasses.replace(_PPO, learning_rate=rate, n_epochs=epochs)
        update(network, policy.optimizer, examples, ppo, rng)
        if steps < LESSONS:
            span = (each / min(settings.steps, LESSONS) for each in (steps, steps + taken))
            cases = draw_cases(training_witnesses(), taken, rng)
            teach(network.predictor, cases, rng, policy.optimizer, (*span,))
        steps += taken
        yield Round(steps, [rollout.total for rollout in played])


def player(env: Any, seed: int, network: PlanningNetwork) -> Lookahead | None:
    """A run plans with its predictor, and never asks TVM. Plans aim at the goal, and no further."""
    options = env.unwrapped.settings
    has_aim = options["reward"] in ("progress", "success") and not options["max_passes"]
    is_ready = network.predictor.lessons >= LEAST_LESSONS and options["type_masks"]
    return Lookahead(env, seed, network) if has_aim and is_ready else None


class _Goals:
    def __init__(self, settings: Settings) -> None:
        options = [{**variant, **settings.options} for variant in _VARIANTS]
        self._envs = [
            dataclasses.replace(settings, options=o).make_env().unwrapped for o in options
        ]
        self._dataset = settings.benchmarks and get_dataset(settings.benchmarks).split("train")

    def draw(self, rng: np.random.Generator, count: int) -> list[Rollout]:
        starts = []
        for index in rng.integers(len(self._envs), size=count):
            env = self._envs[index]
            assert isinstance(env, GoalBuildEnv)
            benchmark = self._dataset.random_benchmark(rng) if self._dataset else None
            observation, _ = env.reset(seed=int(rng.integers(1 << 31)), benchmark=benchmark)
            starts.append(Rollout(env.fork(), observation))
        return starts


def _demonstration(start: Rollout, weight: float) -> list[Example]:
    return [Example(Move(*step), imitation=weight) for step in start.env.demonstration()]


def _explore(
    network: nn.Module, starts: Sequence[Rollout], rng: np.random.Generator
) -> tuple[list[Example], list[Rollout], int]:
    """What the goals teach, the first try at each, and the steps that all tries took."""
    play(sampler(network, rng), firsts := [start.fork() for start in starts])
    failed = [
        (start, [first, *(start.fork() for _ in range(TRIES - 1))])
        for start, first in zip(starts, firsts, strict=True)
        if not first.info.get("success")
    ]
    play(sampler(network, rng), again := [each for _, tries in failed for each in tries[1:]])
    examples = []
    for start, tries in failed:
        rewards = [each.total for each in tries]
        if (spread := statistics.pstdev(rewards)) > 0:
            advantages = (np.array(rewards) - statistics.fmean(rewards)) / max(spread, 0.1)
            for each, advantage in zip(tries, advantages.tolist(), strict=True):
                examples += [Example(move, advantage, each.total) for move in each.moves]
        if not any(each.info.get("success") for each in tries):
            examples += _demonstration(start, WITNESS_WEIGHT)
    return examples, firsts, sum(len(each.moves) for each in firsts + again)


RECIPE = Recipe(
    network=PlanningNetwork,
    steps=120_000,
    n_envs=128,
    greedy=True,
    learner=learn,
    player=player,
    pretrain=pretrained.pretrain,
    product=lambda env: env.graph.structural_hash,
    showcase=showcase,
    showcase_files=SHOWCASE_FILES,
)
