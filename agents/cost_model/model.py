"""A cost model: it scores a graph's configurations, plays Layout, and is saved to a folder."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from relay_gym.agents.cost_model.network import Batch, CostNetwork, layout_facts
from relay_gym.agents.layouts.regression import Terms, posterior
from relay_gym.agents.learning.weights import Weights, save_weights
from relay_gym.benchmarks.tpugraphs import Measurements, Scaler
from relay_gym.benchmarks.tpugraphs.copies import WIDTHS
from relay_gym.benchmarks.tpugraphs.preprocess import (
    SEGMENT_NODES,
    Subgraph,
    pruned_segments,
    signed_log,
    subgraph,
)
from relay_gym.core.errors import FormatError, UsageError, unknown, whole_number
from relay_gym.core.ownership import beside_record, claim_folder
from relay_gym.core.storage import (
    PathLike,
    read_record,
    write_record,
)
from relay_gym.envs.layout.observation import Sample
from relay_gym.graph.ir import Array

VERSION = 2

_FORMAT = "relay-gym cost model"
_RECORD, _WEIGHTS = "cost-model.json", "weights.npz"
_DEVICES = ("cpu", "cuda")
_STATES_AT_ONCE = 1 << 15  # Nodes times configurations.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The size of a cost model, and how it is trained."""

    width: int = 32
    """The size of a node's state."""
    layers: int = 2
    """Rounds of message passing."""
    threshold: int = SEGMENT_NODES
    """The most nodes in a segment. Memory grows with this, and not with the graph."""
    steps: int = 1000
    """Each step learns from one graph."""
    batch: int = 64
    """The configurations of a step, all pairs of which are compared."""
    learning_rate: float = 3e-3
    seed: int = 0
    members: int = 1
    """Networks in the ensemble. Each step trains them all."""
    facts: bool = True
    """Whether to follow layouts through the graph, where the file has upstream's columns."""
    attention: bool = False
    """Across the configurations of a batch. A score then depends on those scored with it.

    It is off because it gained no more than two seeds differ by.
    """

    def __post_init__(self) -> None:
        limits = {"width": (1, 1024), "layers": (0, 32), "batch": (2, 4096), "seed": (0, 2**63)}
        limits["members"] = (1, 64)
        for name in ("threshold", "steps", *limits):
            whole_number(name, getattr(self, name), *limits.get(name, (1, None)))
        if not 0 < self.learning_rate <= 1:
            raise UsageError(f"learning_rate must be in (0, 1], not {self.learning_rate!r}")


class CostModel:
    """Ranks the configurations of layout graphs, or those of tile kernels. `fit` makes one.

    A lower score predicts a shorter run time. Scores compare within one graph only.
    `collections` names what it was trained on. The device is a GPU if there is one.
    """

    def __init__(
        self,
        kind: str,
        scaler: Scaler,
        config_width: int,
        settings: Settings,
        collections: Sequence[str] = (),
        device: str | None = None,
    ) -> None:
        self.kind = kind
        self.widths = (len(scaler.mean), config_width)
        self.settings = settings
        self.collections = list(collections)
        self.reads_layouts = settings.facts and (kind, self.widths) == ("layout", WIDTHS)
        sizes = (config_width, settings.width, settings.layers)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.members = [
                CostNetwork(scaler, *sizes, self.reads_layouts, settings.attention)
                for _ in range(settings.members)
            ]
        self.network = self.members[0]
        if device is not None and device.partition(":")[0] not in _DEVICES:
            raise unknown("device", device, _DEVICES)
        try:
            self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            for member in self.members:
                member.to(self.device)
        except (RuntimeError, AssertionError) as error:
            raise UsageError(f"cannot use the device {device!r}: {error!s:.200}") from None

    def fits(self, graph: Measurements) -> bool:
        """Whether the graph has the kind and the widths of those that the model learnt from."""
        return (graph.kind, graph.widths) == (self.kind, self.widths)

    def scores(self, graph: Measurements, configs: ArrayLike | None = None) -> Array:
        """A score for each configuration, by default for all. No run time is read."""
        if not self.fits(graph):
            raise UsageError(
                f"{graph.path} is a {graph.kind} file with feature widths {graph.widths}, and the "
                f"model is for {self.kind} files with {self.widths}: choose one collection"
            )
        chosen = graph.numbers(configs)
        total = np.zeros((len(self.members), len(chosen)))
        for nodes in self.segments(graph):
            part = subgraph(graph, nodes)
            step = max(1, _STATES_AT_ONCE // max(1, len(nodes)))
            for start in range(0, len(chosen), step):
                settings = signed_log(graph.configs(chosen[start : start + step], part.columns))
                total[:, start : start + step] += self._member_scores(part, settings)
        return self._mean(total)

    def fitted_scores(self, graph: Measurements, configs: ArrayLike | None = None) -> Array:
        """`scores`, corrected by a linear layer that is fitted to the run times of `configs`.

        Those that are NaN get a prediction. On a graph that the model does not fit, the layer
        works alone.
        """
        chosen = graph.numbers(configs)
        prior = self.scores(graph, chosen) if self.fits(graph) else np.zeros(len(chosen))
        if not len(chosen):
            return prior
        terms = Terms.of(graph.kind, signed_log(graph.configs(chosen)))
        return posterior(terms, prior, graph.runtimes[chosen])

    def sample_scores(self, sample: Sample) -> Array:
        """`scores`, from what `Layout-v1` shows of a graph."""
        return self._mean(self._member_scores(sample.graph, sample.settings))

    def segments(self, graph: Measurements) -> list[Array]:
        """A layout is followed over two edges from each node that sets one."""
        return pruned_segments(graph, self.settings.threshold, 2 if self.reads_layouts else 1)

    def embed(
        self, graph: Measurements, nodes: Array, configs: Array, member: int = 0
    ) -> torch.Tensor:
        """One segment's embedding under each configuration: its share of a member's score."""
        part = subgraph(graph, nodes)
        batch = self._batch(part, signed_log(graph.configs(configs, part.columns)))
        costs: torch.Tensor = self.members[member](batch)
        return costs.sum(0, dtype=torch.float64)

    def act(self, observation: Mapping[str, Array], mask: Array) -> int:
        """As a policy for Layout: the allowed pick with the lowest score, whatever was measured."""
        sample = Sample.of({"file": np.array([self.kind == "tile", *self.widths]), **observation})
        first = len(mask) - len(observation["picked"])  # In v1, action 0 is no pick.
        scores = self.sample_scores(sample)
        return first + int(np.where(mask[first:][: len(scores)], scores, np.inf).argmin())

    def weights(self) -> dict[str, torch.Tensor]:
        """The tensors of all members, under their names in a file."""
        return {
            name: tensor
            for number, member in enumerate(self.members)
            for name, tensor in member.state_dict(prefix=f"{number}/" if number else "").items()
        }

    def _batch(self, part: Subgraph, settings: Array) -> Batch:
        arrays = [part.features, part.opcodes.astype(int), part.edges, part.configurable]
        arrays.append(settings.swapaxes(0, 1))
        if self.reads_layouts:
            arrays.append(layout_facts(part, settings))
        return Batch(*(torch.as_tensor(array, device=self.device) for array in arrays))

    @torch.no_grad()
    def _member_scores(self, part: Subgraph, settings: Array) -> Array:
        batch = self._batch(part, settings)
        costs = torch.stack([member(batch) for member in self.members])
        return costs.sum(1, dtype=torch.float64).cpu().numpy()

    def _mean(self, scores: Array) -> Array:
        """Times are learnt up to a factor for each member, so their mean is geometric."""
        members = len(scores)
        mean: Array = (scores ** (1 / members)).prod(0) if self.reads_layouts else scores.mean(0)
        return mean

    def save(self, folder: PathLike) -> None:
        """Write `weights.npz` and `cost-model.json`."""
        save_weights(Path(folder, _WEIGHTS), self.weights())
        fields = {
            "kind": self.kind,
            "config_width": self.widths[1],
            "collections": self.collections,
            "settings": dataclasses.asdict(self.settings),
        }
        write_record(Path(folder, _RECORD), _FORMAT, VERSION, fields)

    @classmethod
    def load(cls, folder: PathLike, device: str | None = None) -> CostModel:
        """The model that `save` wrote."""
        record = read_record(Path(folder, _RECORD), _FORMAT, VERSION, {1: _from_version_1})
        saved = Weights(Path(folder, _WEIGHTS))
        try:
            model = cls(
                record["kind"],
                Scaler(saved["mean"], saved["deviation"]),
                whole_number("config_width", record["config_width"], 1, 1 << 16),
                Settings(**record["settings"]),
                record["collections"],
                device,
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise FormatError(f"{folder} holds a damaged cost model: {error!r:.200}") from None
        saved.restore(model.weights(), ", so the cost model is damaged")
        return model


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its networks were told no facts."""
    settings = fields.get("settings")
    return fields | (
        {"settings": settings | {"facts": False}} if isinstance(settings, dict) else {}
    )


def claim_model(folder: PathLike) -> contextlib.AbstractContextManager[None]:
    """Hold the folder in which a model is going to be saved."""
    is_ours = beside_record(Path(folder, _RECORD), _FORMAT)
    return claim_folder(folder, [_RECORD, _WEIGHTS], is_ours)
