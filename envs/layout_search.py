"""`Layout-v1`: find a fast configuration among hundreds, with a few measurements."""

from __future__ import annotations

import numpy as np

from relay_gym.benchmarks.tpugraphs import SHIPPED_FAMILIES
from relay_gym.envs.layout.env import LayoutEnv, LayoutVersion
from relay_gym.graph.ir import Array

NOISE = 0.005
"""Where the slowest configuration is within this share of the fastest, returns shrink."""

_BAD_LUCK = 0.1


def search_returns(runtimes: Array, picks: int) -> Array:
    """For each configuration, the return of a search in which it is the fastest pick.

    It is 1 - regret / the exact mean regret of random picks, where regret is the logarithm of a
    run time over the best. Regret counts up to that which random picks reach one time in ten, so
    no return is under -9. If even that is 0, there is nothing to search for, and all returns are 0.
    """
    regrets = np.log(runtimes / runtimes.min())
    ordered, left = np.sort(regrets), np.arange(len(runtimes), 0, -1)
    # The chance that random picks miss all configurations before this one.
    missed = np.cumprod(np.append(1, np.maximum(left - picks, 0) / left))
    limit = ordered[missed[:-1] >= _BAD_LUCK][-1]
    if not limit:
        return np.zeros(len(runtimes))
    mean = np.minimum(ordered, limit) @ -np.diff(missed)
    returns: Array = (1 - np.minimum(regrets, limit) / mean) * min(1, ordered[-1] / NOISE)
    return returns


class LayoutSearchEnv(LayoutEnv):
    """Its return is 0 on average for random picks, and 1 for the best."""

    version = LayoutVersion(
        "relay_gym/Layout-v1",
        {**LayoutEnv.version.defaults, "task": "search", "sample": 256, "budget": 8},
        collection=SHIPPED_FAMILIES,
        hops=2,
        can_finish=True,
        tells_sizes=True,
        most_measured=0.25,  # A search that measured most of a small sample could not fail.
        returns=search_returns,
    )
