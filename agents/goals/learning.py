"""How the agent of GraphBuild-v1 learns: by imitation in hindsight, and then by search and PPO.

A witness is a random graph, and so a perfect demonstration for the effects that it happens to
have. The agent first imitates those. Then it plays, and where it fails it tries again on forks.
PPO moves it towards the better tries, and where none succeeds it is shown the witness.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relay_gym.agents.build import SHOWCASE_FILES, showcase
from relay_gym.agents.goals.network import GoalNetwork
from relay_gym.agents.goals.rollouts import Move, Rollout, log_chances, play, stacked
from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.recipe import Recipe, Round
from relay_gym.agents.runs import Settings
from relay_gym.benchmarks import get_dataset
from relay_gym.envs.build import GoalBuildEnv

IMITATION_SHARE, MOST_IMITATION = 0.7, 1_000_000
"""Imitation takes this share of a run's steps, up to so many. It has then learned what it can."""
IMITATION_RATE, PPO_RATE = 2e-3, 3e-4
DEMONSTRATIONS = 256
TRIES = 6
CLIP, ENTROPY, WITNESS_WEIGHT = 0.2, 0.003, 0.3
BATCH = 512

_VARIANTS: Sequence[dict[str, Any]] = [
    *[{}] * 10,
    *[{"reward": "success"}] * 2,
    *[{"level": "hard"}] * 3,
    {"level": "easy"},
]
"""Goals come from these environments in turn, as far as the run's options leave that open."""


class Lesson(NamedTuple):
    """An episode to imitate with some weight, or to reinforce by its advantage over other tries."""

    moves: Sequence[Move]
    reward: float
    weight: float = 0.0
    advantage: float = 0.0


def learn(settings: Settings, policy: ScoringPolicy, steps: int) -> Iterator[Round]:
    """Go on from `steps`. Each round's randomness depends only on the seed and the steps."""
    network, goals = policy.features_extractor.network, _Goals(settings)
    assert isinstance(network, GoalNetwork)
    imitation = min(IMITATION_SHARE * settings.steps, MOST_IMITATION)
    while steps < settings.steps:
        rng = np.random.default_rng([settings.seed, steps])
        if steps < imitation:
            lessons = [_demonstration(start, 1) for start in goals.draw(rng, DEMONSTRATIONS)]
            play(network, played := goals.draw(rng, 2), rng)  # Only for the learning curve.
            taken, done = sum(len(lesson.moves) for lesson in lessons), steps / imitation
            rate, epochs = IMITATION_RATE * min(0.1 + 20 * done, 1.05 - done), 1
        else:
            lessons, played, taken = _explore(network, goals.draw(rng, settings.n_envs), rng)
            done = (steps - imitation) / (settings.steps - imitation)
            rate, epochs = PPO_RATE * (1.05 - done), 2
        policy.optimizer.param_groups[0]["lr"] = rate
        _update(network, policy.optimizer, lessons, epochs, rng)
        steps += taken
        yield Round(steps, [rollout.env.episode_reward for rollout in played])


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


def _demonstration(start: Rollout, weight: float) -> Lesson:
    return Lesson([Move(*step) for step in start.env.demonstration()], 1.0, weight)


def _explore(
    network: nn.Module, starts: Sequence[Rollout], rng: np.random.Generator
) -> tuple[list[Lesson], list[Rollout], int]:
    """What the goals teach, the first try at each, and the steps that all tries took."""
    play(network, firsts := [start.fork() for start in starts], rng)
    failed = [
        (start, [first, *(start.fork() for _ in range(TRIES - 1))])
        for start, first in zip(starts, firsts, strict=True)
        if not first.info.get("success")
    ]
    play(network, again := [each for _, tries in failed for each in tries[1:]], rng)
    lessons = []
    for start, tries in failed:
        rewards = [each.env.episode_reward for each in tries]
        if (spread := statistics.pstdev(rewards)) > 0:
            advantages = (np.array(rewards) - statistics.fmean(rewards)) / max(spread, 0.1)
            pairs = zip(tries, rewards, advantages, strict=True)
            lessons += [Lesson(each.moves, reward, advantage=a) for each, reward, a in pairs]
        if not any(each.info.get("success") for each in tries):
            lessons.append(_demonstration(start, WITNESS_WEIGHT))
    return lessons, firsts, sum(len(each.moves) for each in firsts + again)


def _update(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    lessons: Sequence[Lesson],
    epochs: int,
    rng: np.random.Generator,
) -> None:
    rows = [(move, lesson) for lesson in lessons for move in lesson.moves]
    for _ in range(epochs if rows else 0):
        for batch in np.array_split(rng.permutation(len(rows)), 1 + len(rows) // BATCH):
            optimizer.zero_grad()
            _loss(network, *zip(*(rows[i] for i in batch), strict=True)).backward()  # type: ignore[no-untyped-call]
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()


def _loss(network: nn.Module, moves: Sequence[Move], lessons: Sequence[Lesson]) -> Tensor:
    observations, masks, actions, then = zip(*moves, strict=True)
    reward, weight, advantage = torch.tensor([each[1:] for each in lessons], dtype=torch.float).T
    logits, values = network(stacked(observations))
    chances = log_chances(logits, torch.from_numpy(np.array(masks)))
    now = chances[torch.arange(len(actions)), torch.tensor(actions)]
    ratio = (now - torch.tensor(then)).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(chances.exp() * chances).sum(1)
    own = ENTROPY * entropy - 0.1 * (values - reward) ** 2
    loss: Tensor = -(weight * now + gain + (weight == 0) * own).mean()
    return loss


RECIPE = Recipe(
    GoalBuildEnv.env_id,
    GoalNetwork,
    steps=200_000,
    n_envs=128,
    greedy=True,
    learner=learn,
    product=lambda env: env.graph.structural_hash,
    showcase=showcase,
    showcase_files=SHOWCASE_FILES,
    rivals=("random", "heuristic"),
    test_options={"split": "test"},
)
