"""The suites of traced programs. Their weights are seeded, so nothing is downloaded."""

from __future__ import annotations

import functools

from relay_gym.benchmarks.dataset import SPLITS, Dataset, NamedDataset
from relay_gym.benchmarks.suites import kernels, kernels_v1, programs
from relay_gym.graph.ir import Graph

_MODELS = {
    "train": ("mlp", "resnet18", "bert-layer", "lstm-cell", "gcn"),
    "valid": ("unet", "gat"),
    "test": ("mobilenet-v2", "vit-block"),
}


@functools.cache
def datasets() -> list[Dataset]:
    """A benchmark is traced or built when it is loaded."""
    models = [name for names in _MODELS.values() for name in names]
    splits, wholes = kernels_v1.specs(), programs.loaders()
    return [
        NamedDataset(
            "benchmark://models-v0",
            {name: functools.partial(_model, name) for name in models},
            "Nine whole networks and layers, traced from PyTorch",
            _MODELS,
        ),
        NamedDataset(
            "benchmark://kernels-v0",
            {name: functools.partial(kernels.load, name) for name in kernels.KERNELS},
            "Convolution blocks, dense layers, attention and normalisation from models-v0",
            {s: [name for name, k in kernels.KERNELS.items() if k[0] == s] for s in SPLITS},
        ),
        NamedDataset(
            "benchmark://kernels-v1",
            {n: functools.partial(_layer, s) for each in splits.values() for n, s in each.items()},
            "Generated kernels for training, and held-out ones from published models",
            splits,
        ),
        NamedDataset(
            "benchmark://programs-v0",
            {name: load for loaders in wholes.values() for name, load in loaders.items()},
            "Whole programs of 3 to 30 operators: generated ones, and blocks of models",
            wholes,
        ),
    ]


def _layer(spec: kernels_v1.Spec) -> Graph:
    from relay_gym.benchmarks.suites.layers import graph_of

    return graph_of(spec)


def _model(name: str) -> Graph:
    from relay_gym.benchmarks.suites import models  # It loads PyTorch.
    from relay_gym.graph.tracing import trace_unchecked

    module, examples = models.build(name)
    return trace_unchecked(module, *examples)
