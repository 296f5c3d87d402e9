"""The shipped agent of Rewrite-v0. `relay-gym train --env rewrite --pretrained` makes its file."""

from __future__ import annotations

import functools
import random
from pathlib import Path

import torch
from torch import nn

from relay_gym.agents.learning.weights import load_network
from relay_gym.agents.rewriting.annealing import annealed
from relay_gym.agents.rewriting.guiding import Watched, guided_try
from relay_gym.agents.rewriting.heuristic import optimized
from relay_gym.agents.rewriting.network import MoveNetwork
from relay_gym.agents.rewriting.players import Player
from relay_gym.agents.tasks import Agent
from relay_gym.graph.rules.trail import Trail
from relay_gym.wrappers.forking import Env

WEIGHTS = Path(__file__).with_name("weights.npz")
TRIES, ROLLOUTS, LONGEST = 12, 4, 16
"""A try samples so many rollouts, each of at most so many moves."""


def agent(env: Env, seed: int, folder: Path = WEIGHTS.parent) -> Agent:
    return Player(env, seed, functools.partial(guided, network(folder / WEIGHTS.name)))


def guided(network: nn.Module, start: Trail, rng: random.Random) -> Trail:
    """As `search`, but with the network's moves, and far fewer tries."""
    attempt = functools.partial(guided_try, network, ROLLOUTS, LONGEST)
    return annealed(Watched(optimized(start)), TRIES, rng, attempt)


def network(path: Path = WEIGHTS) -> MoveNetwork:
    with torch.random.fork_rng([]):
        return load_network(path, MoveNetwork())
