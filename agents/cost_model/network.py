"""The graph network: a cost for each node under each configuration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from relay_gym.agents.learning.graphs import means
from relay_gym.benchmarks.tpugraphs.copies import LOG_SIZE_LIMIT, Copies
from relay_gym.benchmarks.tpugraphs.preprocess import Scaler, Subgraph, signed_log
from relay_gym.graph.ir import Array

_OPCODES = 256
_SLOT_VALUES = range(-1, 6)  # A layout slot names one of six dimensions, or none.
_ALIGNMENTS = (4, 8, 16, 128)
_SIZE, _LOG_LIMIT = 28, 20
_FACTS = 3 + 3 * (3 + len(_ALIGNMENTS))


class Batch(NamedTuple):
    """One graph, or several side by side, under the same number of configurations."""

    features: Tensor
    opcodes: Tensor
    edges: Tensor
    configurable: Tensor
    settings: Tensor
    """(configurable, configurations, width), in `signed_log` like the features."""
    facts: Tensor | None = None
    """(nodes, configurations, width): what `layout_facts` tells a network that reads layouts."""


class CostNetwork(nn.Module):
    """Message passing along and against the edges, from each node's features and settings.

    A node's features scale what its settings contribute, since a layout costs more on one shape
    than on another. With `facts`, it is also told what the settings mean, and a node's cost is a
    positive time. With `attention`, each round weighs a state against those of the other
    configurations in the batch.
    """

    mean: Tensor
    deviation: Tensor
    slot_values: Tensor

    def __init__(
        self,
        scaler: Scaler,
        config_width: int,
        width: int,
        layers: int,
        facts: bool = False,
        attention: bool = False,
    ) -> None:
        super().__init__()
        self.config_width = config_width
        for name, values in {
            "mean": scaler.mean,
            "deviation": scaler.deviation,
            "slot_values": signed_log(_SLOT_VALUES),
        }.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))
        self.node = nn.Sequential(
            nn.Linear(len(scaler.mean), 64), nn.GELU(), nn.Linear(64, 2 * width)
        )
        self.opcode = nn.Embedding(_OPCODES, 2 * width)
        self.setting = nn.Linear(config_width * (len(_SLOT_VALUES) + 1), width)
        self.layers = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))
        self.cost = nn.Linear(width, 1, bias=False)
        nn.init.normal_(self.opcode.weight, std=0.1)
        nn.init.zeros_(self.cost.weight)
        self.facts = nn.Linear(_FACTS, 2 * width) if facts else None
        self.attention = nn.Parameter(torch.full((layers, width), 0.1)) if attention else None

    def forward(self, batch: Batch) -> Tensor:
        """(nodes, configurations). A configuration's score is the sum over a graph's nodes."""
        node = self.node((batch.features - self.mean) / self.deviation)
        base, gain = (node + self.opcode(batch.opcodes))[:, None].chunk(2, dim=2)

        one_hot = (batch.settings[..., None] - self.slot_values).abs() < 1e-3
        setting = self.setting(torch.cat([one_hot.flatten(2), batch.settings], dim=2))
        state = base.expand(-1, setting.shape[1], -1).index_add(
            0, batch.configurable, setting * (1 + gain[batch.configurable])
        )
        if self.facts:
            shift, scale = self.facts(batch.facts).chunk(2, dim=2)
            state = state * (1 + scale) + shift
        state = gelu(state)

        consumers, producers = batch.edges.unbind(1)
        for number, layer in enumerate(self.layers):
            own, forward, backward = layer(state).chunk(3, dim=2)
            own = own + means(forward.index_select(0, producers), consumers, len(state))
            own = own + means(backward.index_select(0, consumers), producers, len(state))
            if self.attention is not None:
                own = own * (own * self.attention[number]).softmax(1) * own.shape[1]
            state = state + gelu(own)
        costs: Tensor = self.cost(state)[..., 0]
        if self.facts:  # So far it is the logarithm of the time for one element.
            sizes = batch.features[:, _SIZE, None].clamp(0, LOG_SIZE_LIMIT)
            return (costs.clamp(-_LOG_LIMIT, _LOG_LIMIT) + sizes).exp()
        return costs

    def score_observations(self, observations: Mapping[str, Tensor]) -> Tensor:
        """(observations, sample): the scores for a batch of observations, without facts."""
        real = observations["node_mask"] > 0
        counts = real.sum(1)
        first = counts.cumsum(0) - counts
        edges, configurable = observations["edges"].long(), observations["configurable"].long()
        settings = observations["configs"].transpose(1, 2)[configurable >= 0]
        costs = self(
            Batch(
                observations["node_features"][real][:, : len(self.mean)],
                observations["opcodes"][real].long(),
                (edges + first[:, None, None])[edges[..., 0] >= 0],
                (configurable + first[:, None])[configurable >= 0],
                settings[..., : self.config_width],
            )
        )
        scores: Tensor = costs.new_zeros(len(real), costs.shape[1])
        return scores.index_add(0, real.nonzero()[:, 0], costs)


def layout_facts(graph: Subgraph, settings: Array) -> Array:
    """For each node and configuration: its copies, and its tensors' sizes and innermost axes.

    Vectors and tiles suit an innermost axis that is a multiple of their length.
    """
    copies = Copies.of(graph, settings)
    inner = copies.inner.astype(np.int32)
    tensors = [np.log1p(inner[..., 0]) - 3, np.log1p(inner[..., 1]) - 3]
    tensors += [np.broadcast_to(np.log1p(copies.sizes) / 2 - 4, inner.shape[:3])]
    tensors += [inner[..., 0] & (length - 1) == 0 for length in _ALIGNMENTS]
    return np.concatenate([2 * copies.counts, *tensors], axis=2, dtype=np.float32).swapaxes(0, 1)
