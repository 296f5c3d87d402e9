"""Agents for Layout-v1 that need no training. They see only the observation and the mask."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from relay_gym.agents.layouts.regression import Terms, posterior
from relay_gym.agents.tasks import Agent
from relay_gym.benchmarks.tpugraphs.copies import WIDTHS, Copies
from relay_gym.envs.base import Mask, Observation
from relay_gym.envs.layout_search import FINISH, Sample
from relay_gym.graph.ir import Array
from relay_gym.wrappers.forking import Env

_TILE_PRODUCTS = slice(7, None, 8)


def heuristic(env: Env, seed: int) -> Agent:
    """Pick in the order of `rule_of_thumb`."""
    return Picker(rule_of_thumb, corrects=False)


def search(env: Env, seed: int) -> Agent:
    """Start from the rule of thumb, and correct it by regression on what has been measured."""
    return Picker(rule_of_thumb)


class Picker:
    """An agent that picks the allowed configuration of the least cost.

    The prior is asked once for each sample. With `corrects`, a linear layer is fitted to the
    episode's measurements before each pick.
    """

    def __init__(self, prior: Callable[[Sample], Array], corrects: bool = True) -> None:
        self._prior, self._corrects = prior, corrects
        self._sample_key: object = None

    def __call__(self, observation: Observation, mask: Mask) -> int:
        allowed, sample = np.flatnonzero(mask[1:]), Sample.of(observation)
        if not len(allowed):
            return FINISH
        key = [sample.kind, *((a.shape, a.tobytes()) for a in (*sample.graph, sample.settings))]
        if key != self._sample_key:
            self._costs = self._prior(sample)
            self._terms = Terms.of(sample.kind, sample.settings) if self._corrects else None
            self._sample_key = key
        costs = posterior(self._terms, self._costs, sample.runtimes) if self._terms else self._costs
        return int(1 + allowed[costs[allowed].argmin()])


def rule_of_thumb(sample: Sample) -> Array:
    """A cost for each configuration: how many elements change their layout.

    For tiles, the largest come first. Where the columns are not upstream's, a change is a setting
    that differs from that of the configurable node before it.
    """
    graph, settings = sample.graph, sample.settings
    if sample.kind == "tile":
        costs: Array = -settings[:, 0, _TILE_PRODUCTS].sum(1)
    elif sample.widths == WIDTHS:
        copies = Copies.of(graph, settings)
        costs = (copies.counts * copies.sizes[:, [0, 0, 2]]).sum((1, 2))
    else:
        costs = (settings[:, 1:] != settings[:, :-1]).sum((1, 2))
    return costs.astype(float)
