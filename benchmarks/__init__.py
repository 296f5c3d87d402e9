"""Datasets of benchmarks, and their URIs."""

from relay_gym.benchmarks.benchmark import Benchmark
from relay_gym.benchmarks.dataset import SPLITS, Dataset, NamedDataset, NumberedDataset
from relay_gym.benchmarks.registry import (
    get_benchmark,
    get_dataset,
    list_datasets,
    register_dataset,
)

__all__ = [
    "SPLITS",
    "Benchmark",
    "Dataset",
    "NamedDataset",
    "NumberedDataset",
    "get_benchmark",
    "get_dataset",
    "list_datasets",
    "register_dataset",
]
