"""From a table to a model: fit the ranker, imitate the best tilings, and go on with PPO.

PPO is paid by the ranker. It needs a hundred times more episodes than could be measured, and so
it also meets CPUs that the table lacks.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from relay_gym.agents.learning.networks import one_torch_thread
from relay_gym.agents.learning.ppo import Example, update
from relay_gym.agents.learning.rollouts import Move
from relay_gym.agents.recipe import PPO, Listener
from relay_gym.agents.tuning.model import FILES, FORMAT, LAYERS, RECORD, TABLE, Model, policy_inputs
from relay_gym.agents.tuning.ranker import Ranker
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled.features import Features
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.space import TiledSpace
from relay_gym.compilers.tuning.tiled.table import Race, load_table
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, Cpu
from relay_gym.core.errors import UsageError
from relay_gym.core.ownership import beside_record, claim_folder

ROUNDS = 150
WIDTH = 96

_MOST_OPTIONS = max(len(decision.values) for decision in TILINGS.table.values())
_NEAR_BEST = 1.02
_IMITATION_PASSES = 12
_KERNELS_IN_A_ROUND = 48
_EPISODES_FOR_A_KERNEL = 8
_IMITATION = PPO(n_epochs=1, learning_rate=6e-3, max_grad_norm=math.inf)
_PRACTICE = PPO(n_epochs=2, batch_size=640, ent_coef=0.02, max_grad_norm=math.inf)
_OTHER_CPUS = (
    *(Cpu(8, 16, threads, 32, cache, 16384) for threads, cache in ((4, 256), (8, 1024))),
    *(Cpu(16, 32, threads, 32, 1024, 32768) for threads in (1, 2, 2, 4)),
    *(Cpu(16, 32, threads, 48, 1280, 49152) for threads in (2, 8)),
)


class TileScorer(nn.ModuleList):
    """Scores each option by what it would mean. It has no critic."""

    def __init__(self) -> None:
        inputs = len(Features._fields) + len(TiledSpace.questions()) + len(Cpu._fields)
        sizes = inputs, *[WIDTH] * (LAYERS - 1), 1
        super().__init__(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))

    def scores(self, rows: Tensor) -> Tensor:
        """For rows of `policy_inputs`."""
        for i, layer in enumerate(self):
            rows = layer(rows.relu() if i else rows)
        return rows[:, 0]

    def forward(self, padded: Tensor) -> tuple[Tensor, Tensor]:
        offered = padded.any(2)
        logits = torch.zeros(offered.shape).masked_scatter(offered, self.scores(padded[offered]))
        return logits, torch.zeros(len(padded))


@one_torch_thread()
def pretrain(
    folder: Path, listener: Listener, table: Path = TABLE, rounds: int = ROUNDS, seed: int = 0
) -> None:
    """Fit a model to a table, and write it."""
    if len(races := load_table(table)) < 2:
        raise UsageError("the table needs at least two benchmark runs")
    facts = {"rows": sum(len(race.times) for race in races), "rounds": rounds, "seed": seed}
    with claim_folder(folder, FILES, beside_record(folder / RECORD, FORMAT)):
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            scorer, rng = TileScorer(), np.random.default_rng(seed)
        listener(0, "fitting the ranker")
        weights = {name: weight.numpy() for name, weight in scorer.state_dict().items()}
        model, best = Model(Ranker.fit(races), weights), list(_imitations(races))
        for half, (count, ppo) in enumerate([(_IMITATION_PASSES, _IMITATION), (rounds, _PRACTICE)]):
            optimizer = torch.optim.Adam(scorer.parameters())
            for share in np.arange(count) / max(count, 1):
                listener((half + share) / 2, "PPO" if half else "imitating the best tilings")
                slower = dataclasses.replace(ppo, learning_rate=ppo.learning_rate * (1 - share))
                examples = list(_practice(model, races, rng)) if half else best
                update(scorer, optimizer, examples, slower, rng)
        model.save(folder, **facts, processors=sorted({race.processor for race in races}))


def _moves(
    profile: Profile, tiling: Tiling, cpu: Cpu, model: Model | None = None
) -> Iterator[Move]:
    """The decisions that make a tiling. With a model, each has its chance under that."""
    for i, value in enumerate(tiling):
        if len(offered := TILINGS.options(profile, tiling[:i], cpu)) > 1:
            rows, taken = policy_inputs(profile, tiling[:i], cpu), offered.index(value)
            logits = model.logits(rows) if model else np.zeros(len(rows))
            padded = np.zeros((_MOST_OPTIONS, rows.shape[1]), np.float32)
            padded[: len(rows)] = rows
            chance = float(logits[taken] - np.logaddexp.reduce(logits))
            yield Move(padded, np.arange(_MOST_OPTIONS) < len(rows), taken, chance)


def _imitations(races: Sequence[Race]) -> Iterator[Example]:
    for _, _, cpu, profile, times in races:
        for tiling in (t for t in times if times[t] <= _NEAR_BEST * min(times.values())):
            yield from (Example(move, imitation=1.0) for move in _moves(profile, tiling, cpu))


def _practice(model: Model, races: Sequence[Race], rng: np.random.Generator) -> Iterator[Example]:
    """An episode's advantage is over the others on the same kernel."""
    for index in rng.integers(len(races), size=_KERNELS_IN_A_ROUND):
        _, _, cpu, profile, _ = races[index]
        cpu = cpu if rng.random() < 0.6 else _OTHER_CPUS[rng.integers(len(_OTHER_CPUS))]
        tilings = [model.sample(profile, cpu, (), rng) for _ in range(_EPISODES_FOR_A_KERNEL)]
        scores = model.ranker.scores(profile, tilings, cpu)
        gains = -np.minimum(scores - scores.min(), 0.5)
        for tiling, gain in zip(
            tilings, (gains - gains.mean()) / (gains.std() + 0.02), strict=True
        ):
            yield from (Example(move, float(gain)) for move in _moves(profile, tiling, cpu, model))
