"""How the agents of Rewrite-v0 learn.

The shipped network first imitates scrambles, played backwards. Then it searches from ever new
programs, and imitates those of its own rollouts that got out of a local minimum. A run of `train`
is plain PPO with the same network.
"""

from __future__ import annotations

import collections
import itertools
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from relay_gym.agents.learning.networks import one_torch_thread
from relay_gym.agents.learning.ppo import Example, update
from relay_gym.agents.learning.rollouts import Move
from relay_gym.agents.learning.weights import Weights, save_weights
from relay_gym.agents.recipe import PPO, Listener, Recipe
from relay_gym.agents.rewriting.guiding import Watched, guided_try
from relay_gym.agents.rewriting.network import MoveNetwork, RewriteNetwork
from relay_gym.agents.rewriting.pretrained import WEIGHTS
from relay_gym.benchmarks.rewriting.generated import LEVELS, scramble, undone
from relay_gym.core.ownership import claim_folder
from relay_gym.graph.rules.trail import Trail

ROUNDS, IMITATION_ROUNDS = 25, 6
PROGRAMS = 10
"""In each round of search. One of imitation takes four times as many."""
_SHORT_SCRAMBLE = 40
"""Further from the optimised program, a move backwards is little more than noise."""
_ROLLOUTS, _LONGEST = 8, 8
_PATIENCE = 4
"""A search ends after so many tries in a row that gain nothing."""
_REMEMBERED, _REPLAYED = 20_000, 3072
_RATE, _HORIZON = 2e-3, 70
"""The learning rate, and the round at which it would have fallen to almost nothing."""


@one_torch_thread()
def pretrain(folder: Path, listener: Listener) -> None:
    """It writes the weights after each round, and goes on from those that it finds."""
    torch.manual_seed(0)
    network, path, done = MoveNetwork(), folder / WEIGHTS.name, 0
    optimizer = torch.optim.Adam(network.parameters(), foreach=True)
    memory = collections.deque[Example](maxlen=_REMEMBERED)
    with claim_folder(folder, [path.name], lambda file: "rounds" in Weights(file)):
        if path.exists():
            (saved := Weights(path)).restore(network.state_dict())
            done = int(saved["rounds"])
        for number in range(done, ROUNDS):
            rng, imitates = random.Random(number), number < IMITATION_ROUNDS
            if number <= IMITATION_ROUNDS:
                memory.clear()
            for _ in range(4 * PROGRAMS if imitates else PROGRAMS):
                program = 10 * rng.getrandbits(32) + rng.randrange(8)  # One of the train split.
                memory += _backwards(program) if imitates else _escapes(network, program, rng)
            ppo = PPO(batch_size=64, n_epochs=1, learning_rate=_RATE * (1.03 - number / _HORIZON))
            examples = rng.sample(list(memory), min(len(memory), _REPLAYED))
            update(network, optimizer, examples, ppo, np.random.default_rng(number))
            save_weights(path, network.state_dict() | {"rounds": number + 1}, small=True)
            listener((number + 1) / ROUNDS, f"{len(memory)} examples")


def _backwards(number: int) -> Iterator[Example]:
    steps = list(itertools.islice(scramble("default", number), _SHORT_SCRAMBLE))
    trail = Watched(Trail(steps[-1][0]))
    for move in undone(steps, trail.program.copy()):
        seen = trail.look()
        allowed = trail.allowed(seen, trail.program.nodes)
        yield Example(Move(seen, allowed, trail.number(move)), imitation=1)
        trail.take(move)


def _escapes(network: nn.Module, number: int, rng: random.Random) -> Iterator[Example]:
    """A rollout counts for more the more it gains, and the shorter it is."""
    depth = rng.randint(_SHORT_SCRAMBLE, LEVELS["default"].moves)
    (origin, _), *_, (program, _) = itertools.islice(scramble("default", number), depth)
    (start := Trail(program)).descend(program.operations())
    trail, failures = Watched(start), 0
    while failures < _PATIENCE and trail.program.cost > origin.cost:
        trial, failures = guided_try(network, _ROLLOUTS, _LONGEST, trail, rng), failures + 1
        if trial.beats(trail):
            gain = math.log(trail.program.cost / trial.program.cost)
            weight = min(0.3 + 4 * math.sqrt(gain), 2) / math.sqrt(len(trial.chosen))
            yield from (Example(move, imitation=weight) for move in trial.chosen)
            trail, failures = trial, 0


RECIPE = Recipe(
    network=RewriteNetwork,
    steps=40_000,
    n_envs=8,
    ppo=PPO(gamma=0.9, gae_lambda=0.8, n_epochs=2, batch_size=128, vf_coef=0.1),
    episodes=50,
    pretrain=pretrain,
)
