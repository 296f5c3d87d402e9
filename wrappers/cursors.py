"""Positions in a suite of benchmarks that are safe across threads and fork in constant time."""

from __future__ import annotations

import copy
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from relay_gym.benchmarks import Benchmark, Dataset
from relay_gym.core.errors import UsageError
from relay_gym.graph.ir import Graph

MAX_LISTED = 1_000_000
"""The most benchmarks that are read from an iterator where all are needed at once."""

Suite = Dataset | tuple[Any, ...]


class ArgumentError(UsageError, TypeError):
    """An argument of the wrong kind, or one that is not taken."""


def checked(benchmarks: Iterable[Any]) -> Suite | Iterator[Any]:
    """A dataset as it is, a collection as a tuple, and anything else as an unread iterator."""
    if isinstance(benchmarks, str | bytes | os.PathLike | Benchmark | Graph):
        raise ArgumentError(
            f"expected several benchmarks, not {benchmarks!r}: put one benchmark in a list,"
            " or pass get_dataset(name)"
        )
    if isinstance(benchmarks, Dataset):
        suite: Suite = benchmarks
    elif isinstance(benchmarks, set | frozenset):  # Their order differs between processes.
        suite = tuple(sorted(benchmarks, key=str))
    else:
        try:
            iterator = iter(benchmarks)
        except TypeError:
            raise ArgumentError(f"expected an iterable of benchmarks: {benchmarks!r}") from None
        if not isinstance(benchmarks, Sized):
            return iterator
        suite = tuple(iterator)
    if not suite:
        raise UsageError("there are no benchmarks: the suite is empty")
    return suite


def listed(benchmarks: Iterable[Any]) -> Suite:
    """Like `checked`, but an iterator is read to its end."""
    suite = checked(benchmarks)
    if not isinstance(suite, Iterator):
        return suite
    items = tuple(itertools.islice(suite, MAX_LISTED + 1))
    if len(items) > MAX_LISTED:
        raise UsageError(
            f"the iterator has more than {MAX_LISTED:,} benchmarks and may be infinite:"
            " pass a Dataset itself, or a part"
        )
    return listed(items)


def size_of(suite: Suite) -> int | None:
    return suite.size if isinstance(suite, Dataset) else len(suite)


class Position:
    """An index into a suite. It needs no buffer, and pickles."""

    _lock = threading.Lock()

    def __init__(self, suite: Suite, repeat: bool, index: int = 0) -> None:
        self._suite, self._repeat, self._index = suite, repeat, index

    def __next__(self) -> Any:
        with self._lock:
            index, self._index = self._index, self._index + 1
        size = size_of(self._suite)
        if size is not None and index >= size and not self._repeat:
            raise StopIteration
        return self._suite[index % size if size else index]

    def fork(self) -> Position:
        return Position(self._suite, self._repeat, self._index)


class Tee:
    """One reader of an iterator.

    The items form a chain of cells, `[item, next cell]`, that ends in an empty one. A reader
    holds only its next cell, so forks never nest and an item lives only while some reader has
    yet to reach it.
    """

    def __init__(self, source: Iterator[Any]) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._cell: list[Any] = []

    def __next__(self) -> Any:
        with self._lock:
            if not self._cell:
                self._cell += next(self._source), []
            item, self._cell = self._cell
        return item

    def fork(self) -> Tee:
        twin = object.__new__(Tee)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: object) -> Tee:
        return self.fork()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            copy.deepcopy(self._source)
        except TypeError as error:
            raise ArgumentError(
                f"a wrapper over this iterator cannot be sent to a process or saved ({error}):"
                " pass a list or a dataset, or a function to CycleOverBenchmarksIterator"
            ) from None
        ahead, cell = [], self._cell
        while cell:
            item, cell = cell
            ahead.append(item)
        return _resume, (ahead, self._source)


def _resume(ahead: list[Any], source: Iterator[Any]) -> Tee:
    tee = Tee(source)
    for item in reversed(ahead):
        tee._cell = [item, tee._cell]
    return tee
