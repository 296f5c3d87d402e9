"""From a URI to its dataset or benchmark."""

from __future__ import annotations

import difflib
import importlib
import os
import re
import weakref
from typing import Any

from relay_gym.benchmarks.benchmark import Benchmark, constant
from relay_gym.benchmarks.dataset import DATASETS, SPLITS, Dataset
from relay_gym.benchmarks.files import file_benchmark, folder_dataset, local_path
from relay_gym.core.errors import UsageError
from relay_gym.graph.ir import Graph

# The module whose `datasets()` serves each scheme. It is imported when a URI needs it.
_BUILT_IN = {
    "generator": "generated",
    "benchmark": "suites",
    "rewrite": "rewriting",
    "tpugraphs": "tpugraphs",
}

_in_memory: weakref.WeakValueDictionary[str, Benchmark] = weakref.WeakValueDictionary()


class _InMemory(Benchmark):
    def __reduce__(self) -> tuple[Any, ...]:
        return get_benchmark, (self.graph,)  # So that its URI resolves where it is unpickled.


def register_dataset(dataset: Dataset) -> Dataset:
    """Make a dataset's URIs resolve, and return it. It hides any other under its URI."""
    if not isinstance(dataset, Dataset):
        raise UsageError(f"expected a Dataset, such as a NamedDataset, not {dataset!r}")
    if not re.fullmatch(r"(?!file:|memory:)[\w+.-]+://[^/\s]+", dataset.uri):
        raise UsageError(f"a dataset's URI must look like benchmark://name-v0, not {dataset.uri}")
    DATASETS.register(dataset.uri, dataset)
    return dataset


def list_datasets() -> list[Dataset]:
    """The built-in datasets that are available now, and then the registered ones."""
    built_in = {uri: dataset for scheme in _BUILT_IN for uri, dataset in _built_in(scheme).items()}
    return list((built_in | DATASETS).values())


def get_dataset(name: object) -> Dataset:
    """The dataset for a URI, for `URI/train` and the like, or for a folder of `.relay` files.

    `benchmark://` may be left out.
    """
    if isinstance(name, Dataset):
        return name
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"a dataset is a URI, a folder or a Dataset, not {name!r}")
    if _is_path(name):
        folder, split = os.path.split(name)
        if split in SPLITS and not os.path.exists(local_path(name)):
            return folder_dataset(folder).split(split)
        return folder_dataset(name)
    dataset, rest = _find(str(name).strip().removesuffix("/"))
    if rest and rest not in SPLITS and rest in dataset:
        raise UsageError(f"{name} is one benchmark, not a dataset: put it in a list")
    return dataset.split(rest) if rest else dataset


def get_benchmark(benchmark: object) -> Benchmark:
    """The benchmark for a URI, a path or a `Graph`. A mistyped URI suggests the nearest.

    A graph gets a `memory://` URI from its content, which resolves while the benchmark lives.
    """
    if isinstance(benchmark, Benchmark):
        return benchmark
    if isinstance(benchmark, Graph):
        uri = f"memory://{benchmark.content_hash}"
        return _in_memory.setdefault(uri, _InMemory(uri, constant(benchmark)))
    if not isinstance(benchmark, str | os.PathLike):
        raise UsageError(f"a benchmark is a URI, a path, a Graph or a Benchmark, not {benchmark!r}")
    if _is_path(benchmark):
        return file_benchmark(benchmark)
    uri = str(benchmark).strip()
    if uri.startswith("memory://"):
        if found := _in_memory.get(uri):
            return found
        raise UsageError(f"{uri} was a graph in memory, and is gone: use a saved .relay file")
    dataset, name = _find(uri)
    return dataset.benchmark(name)


def _is_path(name: str | os.PathLike[str]) -> bool:
    if not isinstance(name, str) or name.startswith("file://"):
        return True
    return "://" not in name and (
        os.path.exists(name)
        or name.startswith(("/", ".", "~"))
        or name.endswith((".relay", ".onnx", ".npz"))
    )


def _built_in(uri: str) -> dict[str, Dataset]:
    """The built-in datasets with the scheme of `uri`."""
    if module := _BUILT_IN.get(uri.partition("://")[0]):
        datasets = importlib.import_module(f"relay_gym.benchmarks.{module}").datasets()
        for dataset in datasets:
            dataset._found_by = get_dataset
        return {dataset.uri: dataset for dataset in datasets}
    return {}


def _parts(uri: str) -> tuple[str, str]:
    """The URI of the dataset, and what follows it."""
    scheme, _, path = (uri if "://" in uri else f"benchmark://{uri}").partition("://")
    name, _, rest = path.partition("/")
    return f"{scheme}://{name}", rest


def _find(uri: str) -> tuple[Dataset, str]:
    root, rest = _parts(uri)
    dataset = DATASETS[root] if root in DATASETS else _built_in(root).get(root)
    if dataset is not None:
        return dataset, rest
    known = {dataset.uri: dataset for dataset in list_datasets()}
    message = f"unknown dataset {root!r}."
    if root.startswith("tpugraphs://"):
        message += " TpuGraphs must be on disk first: see `relay-gym tpugraphs --help`."
    by_name = {name.partition("://")[2]: name for name in known}
    for name in difflib.get_close_matches(root.partition("://")[2], by_name, n=1, cutoff=0.5):
        message += f" Did you mean {f'{by_name[name]}/{rest}'.removesuffix('/')!r}?"
    raise UsageError(f"{message} Valid: {', '.join(known)}")
