"""Many cheap candidates for a kernel, of which a ranker picks the few that are worth timing."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from relay_gym.agents.tuning.ranker import Ranker
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.decisions import R
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, Cpu

_TILES = 24
"""How many tiles of each algorithm the rules offer."""
_GENERATIONS = 4


def by_rules(profile: Profile, cpu: Cpu) -> list[Tiling]:
    """The most promising tiles of each algorithm, finished by the rules."""
    tiles = rules.ranked_tiles(profile, cpu)
    algorithms = (
        [tile for tile in tiles if tile[0] == name] for name in TILINGS.options(profile, (), cpu)
    )
    return [rules.finished(profile, cpu, tile) for each in algorithms for tile in each[:_TILES]]


def climb(
    profile: Profile, cpu: Cpu, ranker: Ranker, starts: Sequence[Tiling], parents: int = 5
) -> dict[Tiling, float]:
    """The scores of the starts and of what lies around the best few, the best first."""
    scores: dict[Tiling, float] = {}
    offered, explored = starts, set()
    for _ in range(_GENERATIONS):
        if not (new := [tiling for tiling in dict.fromkeys(offered) if tiling not in scores]):
            break
        scores.update(zip(new, ranker.scores(profile, new, cpu).tolist(), strict=True))
        scores = dict(sorted(scores.items(), key=lambda item: item[1]))
        best = [tiling for tiling in list(scores)[:parents] if tiling not in explored]
        explored.update(best)
        offered = [each for parent in best for each in TILINGS.neighbours(profile, parent, cpu)]
    return scores


def pick(
    scores: dict[R, float],
    tried: Collection[R],
    count: int,
    doubt: float,
    rng: np.random.Generator,
) -> list[R]:
    """The best by scores with some noise. A tile that is already taken counts against its kin."""
    noisy = {t: score + doubt * rng.normal() for t, score in scores.items() if t not in tried}
    picked: list[R] = []
    while noisy and len(picked) < count:
        picked.append(best := min(noisy, key=noisy.__getitem__))
        del noisy[best]
        for tiling in noisy:
            noisy[tiling] += doubt * ((tiling[:4] == best[:4]) + 0.3 * (tiling[0] == best[0]))
    return picked
