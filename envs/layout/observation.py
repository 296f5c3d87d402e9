"""What an agent sees of a graph and a sample of its configurations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from relay_gym.benchmarks.tpugraphs import Measurements
from relay_gym.benchmarks.tpugraphs.preprocess import (
    Subgraph,
    settable_nodes,
    signed_log,
    subgraph,
    with_neighbours,
)
from relay_gym.core.errors import UsageError
from relay_gym.envs.base import Observation
from relay_gym.graph.ir import Array

LOG_LIMIT = 89.0
"""Above the logarithm of any float32."""

_MAX_VALUES = 1 << 26
_MOST = np.iinfo(np.int32).max
_INDICES = ("edges", "configurable")


def boxes(settings: Mapping[str, Any], tells_sizes: bool) -> dict[str, spaces.Box]:
    sample, nodes = settings["sample"], settings["max_nodes"]
    settable = settings["max_configurable"]
    values = nodes * settings["node_width"] + sample * settable * settings["config_width"]
    if values > _MAX_VALUES:
        raise UsageError(
            f"an observation would hold {values} values, and the limit is "
            f"{_MAX_VALUES}: lower sample, max_nodes or max_configurable"
        )
    logs = (-LOG_LIMIT, LOG_LIMIT)
    sizes = {"left_out": 4, "file": 3, "measurements_left": 1} if tells_sizes else {}
    return {
        "node_features": spaces.Box(*logs, (nodes, settings["node_width"])),
        "opcodes": spaces.Box(0, 255, (nodes,), np.int32),
        "node_mask": spaces.Box(0, 1, (nodes,)),
        "edges": spaces.Box(-1, nodes - 1, (2 * nodes, 2), np.int32),
        "configurable": spaces.Box(-1, nodes - 1, (settable,), np.int32),
        "configs": spaces.Box(*logs, (sample, settable, settings["config_width"])),
        "config_mask": spaces.Box(0, 1, (sample,)),
        "picked": spaces.Box(0, 1, (sample,)),
        "runtimes": spaces.Box(*logs, (sample,)),
        **{name: spaces.Box(0, _MOST, (size,), np.int32) for name, size in sizes.items()},
    }


def content(
    graph: Measurements, configs: Array, settings: Mapping[str, Any], hops: int
) -> Observation:
    """What stays the same at every step, without padding.

    It shows the nodes whose settings vary most in the sample, and then their neighbours, as fit.
    """
    max_nodes, values = settings["max_nodes"], graph.configs(configs)
    nodes, columns = settable_nodes(graph)
    chosen, room = np.arange(len(nodes)), min(settings["max_configurable"], max_nodes)
    if len(nodes) > room:
        variety = (values != values[0]).any(axis=2).sum(axis=0)[columns]
        chosen = np.sort(np.argsort(-variety, kind="stable")[:room])
    is_shown = np.zeros(graph.num_nodes, bool)
    is_shown[nodes[chosen]] = True
    for _ in range(hops):
        near = with_neighbours(graph, np.flatnonzero(is_shown))
        is_shown[near[~is_shown[near]][: max_nodes - is_shown.sum()]] = True
    part = subgraph(graph, np.flatnonzero(is_shown), chosen)
    edges = part.edges[: 2 * max_nodes]
    shown = np.zeros((len(configs), len(part.columns), settings["config_width"]), np.float32)
    shown[..., : values.shape[2]] = signed_log(values[:, part.columns])
    whole = graph.num_nodes, len(graph.edges), len(nodes), len(graph.measured)
    return {
        "node_features": part.features,
        "opcodes": part.opcodes,
        "node_mask": np.ones(len(part.opcodes), np.float32),
        "edges": edges,
        "configurable": part.configurable,
        "configs": shown,
        "config_mask": np.ones(len(configs), np.float32),
        "left_out": np.subtract(whole, [*map(len, (part.opcodes, edges, part.columns, configs))]),
        "file": np.array([graph.kind == "tile", *graph.widths]),
    }


def padded(parts: Observation, within: Mapping[str, spaces.Box]) -> Observation:
    """Most of an observation is padding, so filling new arrays is cheaper than copying old ones."""
    seen = {name: np.zeros(box.shape, box.dtype) for name, box in within.items()}
    for name in _INDICES:
        seen[name].fill(-1)
    for name in parts.keys() & seen.keys():
        seen[name][tuple(map(slice, parts[name].shape))] = parts[name]
    return seen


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
