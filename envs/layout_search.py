"""`Layout-v1`: find a fast configuration among hundreds, with a few measurements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from relay_gym.benchmarks.tpugraphs import SHIPPED_FAMILIES, Measurements
from relay_gym.benchmarks.tpugraphs.preprocess import Subgraph, settable_nodes
from relay_gym.core.errors import UsageError
from relay_gym.envs.base import Info, Mask, Observation
from relay_gym.envs.layout import LayoutEnv
from relay_gym.graph.ir import Array

FINISH = 0
NOISE = 0.005
"""Where the slowest configuration is within this share of the fastest, returns shrink."""

_BAD_LUCK = 0.1
_MOST = np.iinfo(np.int32).max


class LayoutSearchEnv(LayoutEnv):
    """What differs from `Layout-v0`:

    - The default task is `search`, among 256 configurations of `layout-cpu-families`.
    - Its return is 0 on average for random picks, and 1 for the best: see `search_returns`.
    - Action 0 finishes, by leaving the remaining picks to chance. Action i + 1 picks row i.
    - The observation reaches two edges from a configurable node, and says what it leaves out.
    """

    env_id = "relay_gym/Layout-v1"
    _collection = SHIPPED_FAMILIES
    _hops = 2

    def __init__(
        self,
        benchmark: object = None,
        *,
        task: str = "search",
        sample: int = 256,
        budget: int = 8,
        max_nodes: int = 256,
        max_configurable: int = 64,
        node_width: int | None = None,
        config_width: int | None = None,
        render_mode: str | None = None,
        **unexpected: Any,
    ) -> None:
        super().__init__(
            benchmark,
            task=task,
            sample=sample,
            budget=budget,
            max_nodes=max_nodes,
            max_configurable=max_configurable,
            node_width=node_width,
            config_width=config_width,
            render_mode=render_mode,
            **unexpected,
        )
        for name, size in {"left_out": 4, "file": 3, "measurements_left": 1}.items():
            self._boxes[name] = spaces.Box(0, _MOST, (size,), np.int32)
        self.observation_space = spaces.Dict(dict(self._boxes))  # type: ignore[assignment]
        self.action_names = ("finish", *self.action_names)
        self.action_space = spaces.Discrete(len(self.action_names))  # type: ignore[assignment]

    def _advance(self, action: int) -> tuple[float, bool, Info]:
        if action != FINISH:
            return super()._advance(action - 1)
        total = 0.0
        for config in np.flatnonzero(super()._mask()).tolist():  # The sample is in random order.
            reward, done, info = super()._advance(config)
            total += reward
            if done:
                break
        return total, True, info

    def _budget(self) -> int:
        """A search that measured most of a small sample could not fail."""
        return min(super()._budget(), max(1, len(self._episode.configs) // 4))

    def _pay(self, found: float) -> float:
        runtimes = self._episode.runtimes
        return float(search_returns(runtimes, self._budget())[(runtimes == found).argmax()])

    def _mask(self) -> Mask:
        return np.append(True, super()._mask())

    def _observation(self) -> Observation:
        observation = super()._observation()
        if self._search:
            observation["measurements_left"][0] = self._budget() - len(self._picks)
        return observation

    def _show(self, graph: Measurements, configs: Array) -> Observation:
        shown = super()._show(graph, configs)
        shown["left_out"][:] = (
            graph.num_nodes - shown["node_mask"].sum(),
            len(graph.edges) - (shown["edges"][:, 0] >= 0).sum(),
            len(settable_nodes(graph)[0]) - (shown["configurable"] >= 0).sum(),
            len(graph.measured) - len(configs),
        )
        shown["file"][:] = (graph.kind == "tile", *graph.widths)
        return shown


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


class Sample(NamedTuple):
    """An observation of `Layout-v1`, without its padding."""

    kind: str
    graph: Subgraph
    settings: Array
    """(configurations, configurable nodes, the file's width), in `signed_log`."""
    runtimes: Array
    """Over that of the first pick, and NaN where nothing was measured."""

    @property
    def widths(self) -> tuple[int, int]:
        return self.graph.features.shape[1], self.settings.shape[2]

    @classmethod
    def of(cls, seen: Mapping[str, Array]) -> Sample:
        if "file" not in seen:
            raise UsageError("this is no observation of Layout-v1: in v0, use `CostModel.act`")
        is_tile, node_width, config_width = seen["file"]
        nodes, configs = int(seen["node_mask"].sum()), int(seen["config_mask"].sum())
        configurable = seen["configurable"][seen["configurable"] >= 0].astype(int)
        graph = Subgraph(
            seen["node_features"][:nodes, :node_width],
            seen["opcodes"][:nodes],
            seen["edges"][seen["edges"][:, 0] >= 0].astype(int),
            configurable,
            np.arange(len(configurable)),
        )
        measured = (seen["picked"] > 0) & (seen.get("measurements_left", 0) > 0)
        return cls(
            "tile" if is_tile else "layout",
            graph,
            seen["configs"][:configs, : len(configurable), :config_width],
            np.where(measured, np.exp(seen["runtimes"].astype(float)), np.nan)[:configs],
        )
