"""TpuGraphs: tensor programs with measured run times under many compiler configurations."""

from relay_gym.benchmarks.tpugraphs.cache import read
from relay_gym.benchmarks.tpugraphs.folders import (
    SHIPPED,
    SHIPPED_FAMILIES,
    GraphFile,
    data_root,
    datasets,
    find_files,
    folder_dataset,
)
from relay_gym.benchmarks.tpugraphs.measurements import Measurements
from relay_gym.benchmarks.tpugraphs.metrics import (
    kendall_tau,
    ordered_pair_accuracy,
    ranking_metrics,
    slowdown,
)
from relay_gym.benchmarks.tpugraphs.preprocess import Scaler, SegmentIndex, segment_bounds

__all__ = [
    "SHIPPED",
    "SHIPPED_FAMILIES",
    "GraphFile",
    "Measurements",
    "Scaler",
    "SegmentIndex",
    "data_root",
    "datasets",
    "find_files",
    "folder_dataset",
    "kendall_tau",
    "ordered_pair_accuracy",
    "ranking_metrics",
    "read",
    "segment_bounds",
    "slowdown",
]
