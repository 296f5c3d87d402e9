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

from relay_gym.agents.baselines import Agent
from relay_gym.agents.policy import one_torch_thread
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.core.errors import FormatError, Notice, UsageError
from relay_gym.envs.base import Mask
from relay_gym.wrappers.forking import Env


def from_run(folder: Path, env: Env, seed: int) -> Agent:
    """It samples, or takes its best action, as `relay-gym eval` has it do."""
    settings = Settings.load(folder)
    with settings.make_env() as trained_in:
        theirs: Any = trained_in.unwrapped
    ours: Any = env.unwrapped
    if theirs.env_id != ours.env_id:
        raise UsageError(f"{folder} holds an agent for {theirs.env_id}, not for {ours.env_id}")
    flags = " ".join(
        f"--set {name}={shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
        for name, value in settings.options.items()
        if name != "split" and theirs.settings.get(name) != ours.settings.get(name)
    )
    if _actions(theirs) != _actions(ours):
        raise UsageError(f"{folder} was trained with other actions: {flags or 'the defaults'}")
    if flags:
        warnings.warn(f"{folder} was trained with {flags}", Notice, stacklevel=1)
    policy, rng = load_policy(folder), np.random.default_rng(seed)
    temperature = 0 if settings.recipe.greedy else 1

    def act(observation: Any, mask: Mask) -> int:
        scores = policy.logits([observation])[0] + temperature * rng.gumbel(size=len(mask))
        return int(np.where(mask, scores, -np.inf).argmax())

    return act


def from_zip(path: Path, env: Env) -> Agent:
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


def _actions(env: Any) -> object:
    return getattr(env, "action_names", env.action_space)


def _shapes(space: spaces.Space[Any]) -> object:
    if isinstance(space, spaces.Dict):
        return {name: part.shape for name, part in space.items()}
    return space.shape
