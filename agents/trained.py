"""Agents from trained policies: a run's folder, or a model that stable-baselines3 saved."""

from __future__ import annotations

import json
import shlex
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file

from relay_gym.agents.learning.networks import NetworkAgent, one_torch_thread
from relay_gym.agents.runs import Settings, is_plain, load_policy
from relay_gym.agents.tasks import Agent, task_of
from relay_gym.core.errors import FormatError, Notice, UsageError
from relay_gym.envs.base import Mask, MaskedEnv
from relay_gym.wrappers.forking import Env


def from_run(env: Env, seed: int, folder: Path) -> Agent:
    """It samples, or takes its best action, as the recipe says."""
    settings, env_id = Settings.load(folder), task_of(env).env_id
    if settings.env != env_id:
        raise UsageError(f"{folder} holds an agent for {settings.env}, not for {env_id}")
    with settings.make_env() as trained_in:
        theirs, ours = _options(trained_in), _options(env)
        flags = " ".join(
            f"--set {name}={shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
            for name, value in settings.options.items()
            if name != "split" and theirs.get(name) != ours.get(name)
        )
        if _actions(trained_in.unwrapped) != _actions(env.unwrapped):
            raise UsageError(f"{folder} was trained with other actions: {flags or 'the defaults'}")
    if flags:
        warnings.warn(f"{folder} was trained with {flags}", Notice, stacklevel=1)
    network, recipe = load_policy(folder).network, settings.recipe
    if recipe.player and (player := recipe.player(env, seed, network)):
        return player  # type: ignore[no-any-return]
    agent = NetworkAgent(network, seed, 0 if recipe.greedy else 1)
    if is_plain(space := env.observation_space):
        return agent

    def act(observation: Any, mask: Mask) -> int:
        return agent(spaces.flatten(space, observation), mask)

    act.reset = agent.reset  # type: ignore[attr-defined]
    return act


def from_zip(env: Env, path: Path) -> Agent:
    """The best allowed action of MaskablePPO, PPO, A2C or DQN, also after `FlattenObservation`."""
    if not path.is_file():
        raise UsageError(f"there is no file {path}")
    try:
        saved: Any = load_from_zip_file(path, device="cpu")
        data, weights, _ = saved
        seen, actions = data["observation_space"], data["action_space"]
        policy = data["policy_class"](seen, actions, lambda _: 0.0, **data["policy_kwargs"])
        policy.load_state_dict(weights["policy"])
    except Exception as error:  # It is a pickle, which can raise anything.
        raise FormatError(f"{path} holds no model of stable-baselines3: {error}") from None
    space = env.observation_space
    flat = _shapes(seen) != _shapes(space)
    if actions != env.action_space or (flat and seen.shape != (spaces.flatdim(space),)):
        raise UsageError(f"{path} was trained in another environment, or with other options")
    policy.set_training_mode(False)

    def act(observation: Any, mask: Mask) -> int:
        batch, _ = policy.obs_to_tensor(spaces.flatten(space, observation) if flat else observation)
        with torch.no_grad(), one_torch_thread():
            if hasattr(policy, "q_net"):
                scores = policy.q_net(batch)
            else:
                scores = policy.get_distribution(batch).distribution.logits
        return int(np.where(mask, scores[0].numpy(), -np.inf).argmax())

    return act


def _options(env: Env) -> Any:
    inner = env.unwrapped
    return inner.settings if isinstance(inner, MaskedEnv) else getattr(inner.spec, "kwargs", {})


def _actions(env: Any) -> object:
    return getattr(env, "action_names", env.action_space)


def _shapes(space: spaces.Space[Any]) -> object:
    if isinstance(space, spaces.Dict):
        return {name: part.shape for name, part in space.items()}
    return space.shape
