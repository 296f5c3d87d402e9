"""TpuGraphs as a PyTorch Geometric dataset, with the fields of Graph Segment Training (GST)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from relay_gym.benchmarks.dataset import SPLITS
from relay_gym.benchmarks.tpugraphs.folders import find_files
from relay_gym.benchmarks.tpugraphs.preprocess import (
    SEGMENT_NODES,
    Scaler,
    SegmentIndex,
    segment_bounds,
)
from relay_gym.core.errors import UsageError, whole_number
from relay_gym.core.storage import PathLike

try:
    from torch_geometric.data import Data, Dataset
except ImportError as error:
    raise ImportError("this needs PyTorch Geometric: pip install 'relay-gym[pyg]'") from error


class TpuGraphsDataset(Dataset):  # type: ignore[misc]
    """One collection, whose graphs are made on access from the cache.

    `root` is any level of the tree, or a `tpugraphs://` URI. `collection` chooses among several.
    `op_feats` are standardised by `scaler`, by default one that is fitted on the train split.
    With `max_configs`, each access draws at most that many of a graph's configurations from
    PyTorch's generator; `config_ids` says which.
    """

    def __init__(
        self,
        root: PathLike,
        collection: str | None = None,
        *,
        threshold: int = SEGMENT_NODES,
        max_configs: int | None = None,
        scaler: Scaler | None = None,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(transform=transform)
        files = find_files(root, collection)
        if len(present := sorted({file.collection for file in files})) > 1:
            raise UsageError(f"{root} holds several collections: choose one of {present}")
        self.files = [f for split in (*SPLITS, "") for f in files if f.split == split]
        self.threshold = threshold
        self.max_configs = (
            None if max_configs is None else whole_number("max_configs", max_configs, 1)
        )
        self.scaler = scaler or Scaler.fit(
            file.load().node_features for file in self.files if file.split == "train"
        )
        self.segment_index = SegmentIndex((file.load() for file in self.files), threshold)

    def len(self) -> int:
        return len(self.files)

    def get(self, idx: int) -> Any:
        graph = self.files[idx].load()
        chosen = np.arange(graph.num_configs)
        if self.max_configs is not None and self.max_configs < graph.num_configs:
            chosen = np.sort(torch.randperm(graph.num_configs)[: self.max_configs].numpy())
        configs = graph.configs(chosen)
        return Data(
            edge_index=torch.tensor(graph.edges.T.copy()),
            op_feats=torch.from_numpy(self.scaler(graph.node_features)),
            op_code=torch.tensor(graph.opcodes),
            config_feats=torch.from_numpy(configs).flatten(0, 1),
            config_idx=torch.tensor(graph.configurable),
            config_ids=torch.from_numpy(chosen),
            num_config=torch.tensor([len(chosen)]),
            num_config_idx=torch.tensor([configs.shape[1]]),
            y=torch.from_numpy(graph.runtimes[chosen]),
            partptr=torch.from_numpy(segment_bounds(graph.num_nodes, self.threshold)),
            partition_idx=torch.tensor([self.segment_index.offsets[idx]]),
            num_nodes=graph.num_nodes,
        )

    def get_idx_split(self) -> dict[str, list[int]]:
        """The positions of the graphs in `train`, `valid` and `test`."""
        splits = [self.files[index].split for index in self.indices()]
        return {split: [i for i, own in enumerate(splits) if own == split] for split in SPLITS}
