"""From a table to a model: fit the ranker, imitate the best tilings, and go on with PPO.

PPO is paid by the ranker. It needs a hundred times more episodes than could be measured, and so
it also meets CPUs that the table lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relay_gym.agents.learning.networks import one_torch_thread
from relay_gym.agents.tiles.model import Model, policy_inputs
from relay_gym.agents.tiles.network import TileScorer
from relay_gym.agents.tiles.ranker import Ranker
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled import space
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.space import Cpu
from relay_gym.compilers.tuning.tiled.table import Race
from relay_gym.core.errors import UsageError

ROUNDS = 150

_NEAR_BEST = 1.02
_IMITATION_STEPS = 1500
_BATCH = 256
_KERNELS_IN_A_ROUND = 48
_EPISODES_FOR_A_KERNEL = 8
_CLIP = 0.2
_ENTROPY = 0.02
_OTHER_CPUS = (
    *(Cpu(8, 16, threads, 32, cache, 16384) for threads, cache in ((4, 256), (8, 1024))),
    *(Cpu(16, 32, threads, 32, 1024, 32768) for threads in (1, 2, 2, 4)),
    *(Cpu(16, 32, threads, 48, 1280, 49152) for threads in (2, 8)),
)


class _Steps(NamedTuple):
    """The decisions of some episodes: the rows of all their options, and which were taken."""

    inputs: Tensor
    """(steps, options, features), with zeros where there is no option."""
    offered: Tensor
    taken: Tensor
    episode: Tensor

    @staticmethod
    def of(episodes: Sequence[tuple[Profile, Cpu, Tiling]]) -> _Steps:
        rows, taken, owners = [], [], []
        for number, (profile, cpu, tiling) in enumerate(episodes):
            for i, value in enumerate(tiling):
                if len(offered := space.options(profile, tiling[:i], cpu)) > 1:
                    rows.append(torch.from_numpy(policy_inputs(profile, tiling[:i], cpu)))
                    taken.append(offered.index(value))
                    owners.append(number)
        inputs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return _Steps(inputs, inputs.any(2), torch.tensor(taken), torch.tensor(owners))

    def log_chances(self, scorer: TileScorer, at: Any = slice(None)) -> tuple[Tensor, Tensor]:
        """Of the options taken, and the entropy of each step."""
        offered = self.offered[at]
        logits = torch.full(offered.shape, -1e4).masked_scatter(
            offered, scorer(self.inputs[at][offered])
        )
        logs = logits.log_softmax(1)
        return logs.gather(1, self.taken[at][:, None])[:, 0], -(logs.exp() * logs).sum(1)


@one_torch_thread()
def fit(
    races: Sequence[Race],
    rounds: int = ROUNDS,
    seed: int = 0,
    listener: Callable[[float, str], None] = lambda done, status: None,
) -> Model:
    """`listener` hears how many rounds of PPO are done."""
    if len(races) < 2:
        raise UsageError("the table needs at least two races")
    listener(0, "fitting the ranker")
    ranker, rng = Ranker.fit(races), np.random.default_rng(seed)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        scorer = TileScorer()
    model = Model(ranker, {name: weight.numpy() for name, weight in scorer.state_dict().items()})
    listener(0, "imitating the best tilings")
    _imitate(scorer, races, rng)
    optimizer = torch.optim.Adam(scorer.parameters())
    for done in range(rounds):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - done / rounds)
        gap = _improve(scorer, optimizer, model, races, rng)
        listener(done + 1, f"a sample takes {gap:.3f} times as long as the best of its group")
    return model


def _imitate(scorer: TileScorer, races: Sequence[Race], rng: np.random.Generator) -> None:
    steps = _Steps.of(
        [
            (race.profile, race.cpu, tiling)
            for race in races
            for tiling, seconds in race.times.items()
            if seconds <= _NEAR_BEST * min(race.times.values())
        ]
    )
    count = min(_IMITATION_STEPS, len(steps.taken))
    optimizer = torch.optim.AdamW(scorer.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=count + 1)
    for _ in range(count):
        logs, _ = steps.log_chances(scorer, rng.integers(len(steps.taken), size=_BATCH))
        _descend(optimizer, -logs.mean())
        schedule.step()


def _improve(
    scorer: TileScorer,
    optimizer: torch.optim.Optimizer,
    model: Model,
    races: Sequence[Race],
    rng: np.random.Generator,
) -> float:
    """One round of PPO. An episode's advantage is over the others on the same kernel."""
    episodes, scores = [], []
    for index in rng.integers(len(races), size=_KERNELS_IN_A_ROUND):
        profile = races[index].profile
        cpu = (
            races[index].cpu if rng.random() < 0.6 else _OTHER_CPUS[rng.integers(len(_OTHER_CPUS))]
        )
        tilings = [model.sample(profile, cpu, (), rng) for _ in range(_EPISODES_FOR_A_KERNEL)]
        episodes += [(profile, cpu, tiling) for tiling in tilings]
        scores.append(model.ranker.scores(profile, tilings, cpu))
    gaps = np.array(scores) - np.min(scores, 1, keepdims=True)
    gains = -np.minimum(gaps, 0.5)
    gains = (gains - gains.mean(1, keepdims=True)) / (gains.std(1, keepdims=True) + 0.02)
    steps = _Steps.of(episodes)
    advantages = torch.from_numpy(gains.ravel()).float()[steps.episode]
    with torch.no_grad():
        before, _ = steps.log_chances(scorer)
    for _ in range(2):
        for at in np.array_split(rng.permutation(len(before)), 4):
            logs, entropy = steps.log_chances(scorer, at)
            ratio, advantage = (logs - before[at]).exp(), advantages[at]
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantage)
            _descend(optimizer, -(gain + _ENTROPY * entropy).mean())
    return float(np.exp(gaps.mean()))


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
