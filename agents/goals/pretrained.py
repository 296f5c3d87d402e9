"""The shipped agent of GraphBuild-v1, and the training that makes it."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from relay_gym.agents.goals.lookahead import Lookahead
from relay_gym.agents.goals.network import PlanningNetwork
from relay_gym.agents.learning.networks import NetworkAgent
from relay_gym.agents.learning.weights import load_network, save_weights
from relay_gym.agents.recipe import Listener
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.agents.tasks import Agent
from relay_gym.agents.training import train
from relay_gym.core.errors import UsageError
from relay_gym.envs.build import GoalBuildEnv
from relay_gym.wrappers.forking import Env

WEIGHTS = Path(__file__).with_name("weights.npz")
CALLS = 24
"""The most calls of TVM with which it checks its plans in an episode."""


def agent(env: Env, seed: int, folder: Path = WEIGHTS.parent) -> Agent:
    return Lookahead(env, seed, _fitting(env, folder), CALLS)


def policy(env: Env) -> Agent:
    """Its policy alone, which takes its best action and does not plan."""
    return NetworkAgent(_fitting(env, WEIGHTS.parent))


def _fitting(env: Env, folder: Path) -> PlanningNetwork:
    ours: Any = env.unwrapped
    if ours.action_names != _usual().action_names:
        raise UsageError("the pretrained agent knows only the opset all-v1, with no max_passes")
    if ours.goal_passes != _usual().goal_passes:
        raise UsageError("the pretrained agent knows only the passes of the back end relax")
    return network(folder / WEIGHTS.name)


_usual = functools.cache(GoalBuildEnv)


@functools.cache
def network(path: Path = WEIGHTS) -> PlanningNetwork:
    env: Any = _usual()
    with torch.random.fork_rng([]):
        return load_network(path, PlanningNetwork(env.observation_space, len(env.action_names)))


def pretrain(folder: Path, listener: Listener, steps: int = 1_600_000) -> None:
    """A long run, which resumes, and its weights."""
    settings, run = Settings.of(GoalBuildEnv.env_id, steps), folder / "run"
    train(settings, run, listener=lambda done, status: listener(done / steps, status))
    save_weights(folder / WEIGHTS.name, load_policy(run).network.state_dict(), small=True)
