"""Lazy, possibly infinite collections of benchmarks."""

from __future__ import annotations

import abc
import copy
import difflib
import hashlib
import itertools
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from relay_gym.benchmarks.benchmark import Benchmark, Call, Loader, constant
from relay_gym.core.errors import UsageError, look_up, unknown, whole_number
from relay_gym.core.registry import Registry
from relay_gym.graph.ir import Graph

SPLITS = ("train", "valid", "test")

_RANDOM_RANGE = 1 << 31  # How much of an infinite dataset `random_benchmark` draws from.


class Dataset(abc.ABC):
    """Benchmarks in a fixed order, whose URIs are the dataset's and then `/NAME`.

    Nothing is loaded until a benchmark's content is asked for. A `uri` without a scheme gets
    `benchmark://`. Iterating gives the benchmarks, and `dataset[i]` takes constant time.
    """

    _found_by: Callable[[str], Dataset] | None = None  # For a built-in one: what looks it up.

    def __init__(self, uri: str, description: str = "") -> None:
        self.uri = (uri if "://" in uri else f"benchmark://{uri}").removesuffix("/")
        self.description = description
        self._prefix = f"{self.uri}/"  # A split keeps that of the whole.
        self._whole: Dataset | None = None  # What this is a split of.

    @property
    @abc.abstractmethod
    def size(self) -> int | None:
        """The number of benchmarks, or None if they never end."""

    @abc.abstractmethod
    def _name(self, index: int) -> str:
        """The name of the benchmark at a position."""

    @abc.abstractmethod
    def _loader(self, name: str) -> Loader:
        """The loader of a benchmark, or a `UsageError` that suggests the nearest."""

    @abc.abstractmethod
    def _restrict(self, split: str) -> None:
        """On a new copy: keep one split only."""

    def benchmark_uris(self) -> Iterator[str]:
        """Every URI, in order."""
        indices = itertools.count() if self.size is None else range(self.size)
        return (self._prefix + self._name(index) for index in indices)

    def benchmarks(self) -> Iterator[Benchmark]:
        """Every benchmark, in order."""
        return map(self.benchmark, self.benchmark_uris())

    def benchmark(self, uri: str) -> Benchmark:
        """The benchmark with this URI, or with this name within the dataset."""
        name = str(uri).removeprefix(self._prefix)
        return Benchmark(self._prefix + name, self._loader(name), self)

    def random_benchmark(self, rng: np.random.Generator | int | None = None) -> Benchmark:
        """A uniform draw; from an infinite dataset, among the first 2**31."""
        if self.size == 0:
            raise UsageError(f"{self.uri} has no benchmarks")
        return self[int(np.random.default_rng(rng).integers(self.size or _RANDOM_RANGE))]

    def split(self, name: str) -> Self:
        """The `train`, `valid` or `test` part. The three are disjoint, and datasets too."""
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        if self._whole is not None:
            raise UsageError(f"{self.uri} is a split already")
        part = copy.copy(self)
        part.uri, part._whole = self._prefix + name, self
        part._restrict(name)
        return part

    def __getitem__(self, index: int) -> Benchmark:
        if self.size is None:
            return self.benchmark(self._name(whole_number("an index", index, 0)))
        return self.benchmark(self._name(range(self.size)[index]))

    def __iter__(self) -> Iterator[Benchmark]:
        return self.benchmarks()

    def __contains__(self, benchmark: object) -> bool:
        try:
            self.benchmark(str(benchmark))
        except UsageError:
            return False
        return True

    def __len__(self) -> int:
        if self.size is None:  # Not a TypeError, which `list` would ignore and never return.
            raise UsageError(f"{self.uri} is infinite: take a part with itertools.islice")
        return self.size

    def __bool__(self) -> bool:
        return self.size != 0

    def __repr__(self) -> str:
        return f"<Dataset {self.uri} of {'infinite' if self.size is None else self.size} size>"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A built-in dataset pickles by its URI, and any other by value, lambdas included."""
        import cloudpickle

        if self._whole is not None:
            return self._whole.split, (self.uri.removeprefix(self._prefix),)
        if self._found_by is not None:
            return self._found_by, (self.uri,)
        content = cloudpickle.dumps((type(self), vars(self)))
        return _revive, (content, DATASETS.get(self.uri) is self)


def _revive(content: bytes, registered: bool) -> Dataset:
    kind, fields = pickle.loads(content)
    dataset: Dataset = object.__new__(kind)
    vars(dataset).update(fields)
    if registered:
        DATASETS.setdefault(dataset.uri, dataset)
    return dataset


DATASETS: Registry[Dataset] = Registry(__name__, "dataset")
"""The users' datasets. The built-in ones are found when a URI needs them."""


class NamedDataset(Dataset):
    """A finite dataset: each name maps to a graph, or to a function that loads the content.

    `splits` lists the names in each split. Without it, a tenth (at least one of three or more)
    goes to `valid` and a tenth to `test`, chosen by a hash of the names.
    """

    def __init__(
        self,
        uri: str,
        loaders: Mapping[str, Loader | Graph],
        description: str = "",
        splits: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        super().__init__(uri, description)
        self._loaders: dict[str, Loader] = {}
        for name, loader in loaders.items():
            if not isinstance(name, str) or not (callable(loader) or isinstance(loader, Graph)):
                raise UsageError(f"{name!r} must be a str that maps to a Graph or a function")
            self._loaders[name] = constant(loader) if isinstance(loader, Graph) else loader
        self._names = list(self._loaders)
        self._split_of = _hashed_splits(self._names) if splits is None else {}
        for split, names in (splits or {}).items():
            if split not in SPLITS:
                raise unknown("split", split, SPLITS)
            for name in names:
                look_up("benchmark", name, self._loaders)
                if self._split_of.setdefault(name, split) != split:
                    raise UsageError(f"{name!r} is in both {self._split_of[name]} and {split}")

    @property
    def size(self) -> int:
        return len(self._names)

    def _name(self, index: int) -> str:
        return self._names[index]

    def _loader(self, name: str) -> Loader:
        if name in self._loaders:
            return self._loaders[name]
        message = f"{self.uri} has no benchmark {name!r}."
        for nearest in difflib.get_close_matches(name, self._names, n=1, cutoff=0):
            message += f" Did you mean {self._prefix + nearest!r}?"
        raise UsageError(message)

    def _restrict(self, split: str) -> None:
        self._names = [name for name in self._names if self._split_of.get(name) == split]
        self._loaders = {name: self._loaders[name] for name in self._names}


class NumberedDataset(Dataset):
    """An infinite dataset, whose benchmark `URI/N` is `make(N)`.

    Numbers that end in 8 are `valid`, those that end in 9 are `test`, and the rest `train`.
    """

    def __init__(self, uri: str, make: Callable[[int], Any], description: str = "") -> None:
        super().__init__(uri, description)
        self._make = make
        self._last_digits = range(10)

    @property
    def size(self) -> None:
        return None

    def _name(self, index: int) -> str:
        tens, position = divmod(index, len(self._last_digits))
        return str(10 * tens + self._last_digits[position])

    def _loader(self, name: str) -> Loader:
        if re.fullmatch("0|[1-9][0-9]{0,17}", name) and int(name) % 10 in self._last_digits:
            return Call(self._make, (int(name),))
        digits = re.search("[0-9]{1,18}", name.rpartition("/")[2])
        tens, last = divmod(int(digits[0]) if digits else 0, 10)
        nearest = 10 * tens + min(self._last_digits, key=lambda digit: abs(digit - last))
        raise UsageError(
            f"{self.uri} has no benchmark {name!r}. Did you mean '{self._prefix}{nearest}'?"
        )

    def _restrict(self, split: str) -> None:
        self._last_digits = {"train": range(8), "valid": range(8, 9), "test": range(9, 10)}[split]


def _hashed_splits(names: list[str]) -> dict[str, str]:
    held_out = max(1, len(names) // 10) if len(names) >= 3 else 0
    splits = itertools.chain(["test", "valid"] * held_out, itertools.repeat("train"))
    shuffled = sorted(names, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return dict(zip(shuffled, splits, strict=False))
