"""A cost model: it scores a graph's configurations, plays `Layout-v0`, and is saved to a folder."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike

from relay_gym.agents.cost_model.network import Batch, CostNetwork
from relay_gym.benchmarks.tpugraphs import Measurements, Scaler
from relay_gym.benchmarks.tpugraphs.npz import NpzFile
from relay_gym.benchmarks.tpugraphs.preprocess import (
    SEGMENT_NODES,
    pruned_segments,
    signed_log,
    subgraph,
)
from relay_gym.core.errors import FormatError, UsageError, unknown, whole_number
from relay_gym.core.ownership import beside_record, claim_folder
from relay_gym.core.storage import (
    PathLike,
    atomic_writer,
    read_record,
    storage_errors,
    write_record,
)
from relay_gym.graph.ir import Array

VERSION = 1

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

    def __post_init__(self) -> None:
        limits = {"width": (1, 1024), "layers": (0, 32), "batch": (2, 4096), "seed": (0, 2**63)}
        for name in ("width", "layers", "threshold", "steps", "batch", "seed"):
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
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = CostNetwork(scaler, config_width, settings.width, settings.layers)
        if device is not None and device.partition(":")[0] not in _DEVICES:
            raise unknown("device", device, _DEVICES)
        try:
            self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            self.network.to(self.device)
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
        chosen = np.arange(graph.num_configs) if configs is None else np.atleast_1d(configs)
        total = np.zeros(len(chosen))
        with torch.no_grad():
            for nodes in pruned_segments(graph, self.settings.threshold):
                step = max(1, _STATES_AT_ONCE // max(1, len(nodes)))
                for start in range(0, len(chosen), step):
                    part = self.embed(graph, nodes, chosen[start : start + step])
                    total[start : start + step] += part.cpu().numpy()
        return total

    def embed(self, graph: Measurements, nodes: Array, configs: Array) -> torch.Tensor:
        """One segment's embedding under each configuration: its share of the score."""
        part = subgraph(graph, nodes)
        settings = signed_log(graph.configs(configs, part.columns)).transpose(1, 0, 2)
        arrays = (part.features, part.opcodes.astype(int), part.edges, part.configurable, settings)
        batch = Batch(*(torch.as_tensor(a, device=self.device) for a in arrays))
        costs: torch.Tensor = self.network(batch)
        return costs.sum(0, dtype=torch.float64)

    def act(self, observation: Mapping[str, Array], mask: Array) -> int:
        """As a policy for `Layout-v0`: the allowed action with the lowest score."""
        batch = {k: torch.as_tensor(v[None], device=self.device) for k, v in observation.items()}
        with torch.no_grad():
            scores = self.network.score_observations(batch)[0].cpu().numpy()
        return int(np.where(mask, scores, np.inf).argmin())

    def save(self, folder: PathLike) -> None:
        """Write `weights.npz` and `cost-model.json`."""
        weights = {name: value.cpu().numpy() for name, value in self.network.state_dict().items()}
        with atomic_writer(Path(folder, _WEIGHTS)) as file:
            np.savez(file, **weights)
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
        record = read_record(Path(folder, _RECORD), _FORMAT, VERSION)
        path = Path(folder, _WEIGHTS)
        with storage_errors("read", path), path.open("rb") as file:
            npz = NpzFile(path, file)
            try:
                model = cls(
                    record["kind"],
                    Scaler(npz.read("mean"), npz.read("deviation")),
                    whole_number("config_width", record["config_width"], 1, 1 << 16),
                    Settings(**record["settings"]),
                    record["collections"],
                    device,
                )
                weights = {n: torch.tensor(npz.read(n)) for n in model.network.state_dict()}
                model.network.load_state_dict(weights)
            except (KeyError, TypeError, RuntimeError) as error:
                raise FormatError(f"{folder} holds a damaged cost model: {error!r:.200}") from None
        for name, weight in weights.items():
            if not weight.isfinite().all():
                raise FormatError(f"{path} is damaged: {name} holds NaN or infinity")
        return model


def claim_model(folder: PathLike) -> contextlib.AbstractContextManager[None]:
    """Hold the folder in which a model is going to be saved."""
    is_ours = beside_record(Path(folder, _RECORD), _FORMAT)
    return claim_folder(folder, [_RECORD, _WEIGHTS], is_ours)
