"""The four wrappers that choose the benchmark at each reset."""

from __future__ import annotations

import abc
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium.envs.registration import EnvSpec

from relay_gym.benchmarks import Dataset, get_benchmark
from relay_gym.core.errors import Error, Notice, UsageError, whole_number
from relay_gym.envs.base import Info
from relay_gym.graph.ir import Graph
from relay_gym.wrappers.base import ReplayOptions, Wrapper
from relay_gym.wrappers.cursors import ArgumentError, Position, Tee, checked, listed
from relay_gym.wrappers.forking import Env

MAX_SKIPS = 1000
"""The most benchmarks that one reset draws in vain."""


class BenchmarksExhausted(Error, StopIteration):
    """`IterateOverBenchmarks` was reset after its last benchmark."""


class _ChoosesBenchmark(Wrapper, abc.ABC):
    """With `skip_errors`, a reset that fails on a benchmark gives a notice and takes the next."""

    skip_errors = False
    skipped: Mapping[str, str] = {}
    """The error of each benchmark that has been skipped."""
    _follows_seed: ClassVar[bool] = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """It tells Gymnasium's checker when a seed does not decide the benchmark."""
        if spec := super().spec:
            spec.nondeterministic |= not self._follows_seed
        return spec

    @abc.abstractmethod
    def _choose(self, seed: int | None) -> object:
        """The benchmark of the next episode."""

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        benchmark: object = None,
        **more: Any,
    ) -> tuple[Any, Info]:
        """Start an episode on the next benchmark. The seed and the options are passed on."""
        if isinstance(options, ReplayOptions):
            return super().reset(seed=seed, options=options, **more)
        if benchmark is not None or (options or {}).get("benchmark") is not None:
            raise ArgumentError(f"{self.class_name()} chooses the benchmark: reset() takes none")
        if seed is not None:  # Refused here, so that a bad call uses up no benchmark.
            seed = whole_number("the seed", seed, 0)
        failed: dict[str, str] = {}
        for attempt in range(MAX_SKIPS):
            chosen = self._choose(None if attempt else seed)
            if failed and _name(chosen) in failed:
                continue
            try:
                given = {**(options or {}), "benchmark": chosen}
                observation, info = super().reset(seed=seed, options=given, **more)
            except Error as error:
                if not self.skip_errors:
                    raise
                failed[name := _name(chosen)] = cause = str(error)
                if name not in self.skipped:
                    warnings.warn(f"skipped {name}: {cause}", Notice, stacklevel=2)
                self.skipped = {**self.skipped, name: cause}
            else:
                return observation, {**info, "skipped": failed} if failed else info
        raise UsageError(f"no benchmark works, in {MAX_SKIPS} draws. The last error: {cause}")


class IterateOverBenchmarks(_ChoosesBenchmark):
    """Each reset takes the next of `benchmarks`, which may be infinite.

    After the last, `reset` raises `BenchmarksExhausted`, a `StopIteration`. A fork goes on from
    the same position by itself or, with `fork_shares_iterator`, takes turns with its parent.
    """

    _repeats: ClassVar[bool] = False

    def __init__(
        self,
        env: Env,
        benchmarks: Iterable[Any],
        fork_shares_iterator: bool = False,
        *,
        skip_errors: bool = False,
    ) -> None:
        suite = checked(benchmarks)
        self._cursor: Position | Tee | None
        if isinstance(suite, Iterator):
            super().__init__(env)  # A spec cannot make an iterator again.
            self._cursor = Tee(itertools.cycle(suite) if self._repeats else suite)
        else:
            super().__init__(
                env,
                benchmarks=suite,
                fork_shares_iterator=fork_shares_iterator,
                skip_errors=skip_errors,
            )
            self._cursor = Position(suite, self._repeats)
        self.fork_shares_iterator, self.skip_errors = fork_shares_iterator, skip_errors

    def _choose(self, seed: int | None) -> object:
        if self._cursor is None:
            raise UsageError(f"this {self.class_name()} is closed, and has let go of its iterator")
        try:
            return next(self._cursor)
        except StopIteration:
            if self._repeats:
                raise UsageError("there are no benchmarks: the iterator is empty") from None
            raise BenchmarksExhausted(
                "every benchmark has been used. CycleOverBenchmarks and make_vec_env start again,"
                " as stable-baselines3 needs: it resets once more than it plays"
            ) from None

    def fork_attributes(self) -> dict[str, Any]:
        cursor = self._cursor
        return {"_cursor": cursor if cursor is None or self.fork_shares_iterator else cursor.fork()}

    def close(self) -> None:
        if isinstance(self._cursor, Tee):
            self._cursor = None
        super().close()


class CycleOverBenchmarks(IterateOverBenchmarks):
    """Like `IterateOverBenchmarks`, but starts again after the last benchmark.

    To do so it remembers what an iterator gave. A dataset or a list needs no such memory.
    """

    _repeats = True


class CycleOverBenchmarksIterator(_ChoosesBenchmark):
    """Each reset takes the next benchmark from `make_benchmark_iterator()`.

    The function is called again whenever its iterator ends. A fork starts a new iterator.
    """

    _not_forked = ("_iterator", "_taken")

    def __init__(
        self,
        env: Env,
        make_benchmark_iterator: Callable[[], Iterable[Any]],
        *,
        skip_errors: bool = False,
    ) -> None:
        if not callable(make_benchmark_iterator):
            raise ArgumentError(
                f"expected a function that returns benchmarks, not {make_benchmark_iterator!r:.80}"
            )
        super().__init__(
            env, make_benchmark_iterator=make_benchmark_iterator, skip_errors=skip_errors
        )
        self.skip_errors = skip_errors
        self.make_benchmark_iterator = make_benchmark_iterator
        self._taken = 0
        self._iterator: Iterator[Any] | None = self._new_iterator()

    def _new_iterator(self) -> Iterator[Any]:
        return iter(checked(self.make_benchmark_iterator()))

    def _choose(self, seed: int | None) -> object:
        if self._iterator is None:
            self._iterator = itertools.islice(self._new_iterator(), self._taken, None)
        for benchmark in self._iterator:
            self._taken += 1
            return benchmark
        if self._taken == 0:
            raise UsageError("there are no benchmarks: the function returned an empty iterator")
        self._iterator, self._taken = None, 0
        return self._choose(seed)

    def fork_attributes(self) -> dict[str, Any]:
        factory = self.make_benchmark_iterator
        return {"make_benchmark_iterator": factory, "_iterator": None, "_taken": 0}

    def __getstate__(self) -> dict[str, Any]:
        """A generator does not pickle: the copy makes a new one and skips what was taken."""
        return {**vars(self), "_iterator": None}


class RandomOrderBenchmarks(_ChoosesBenchmark):
    """Each reset draws one of `benchmarks` uniformly, with replacement, in constant time.

    `rng` is a NumPy generator or a seed, and `reset(seed=...)` replaces it. A fork draws from a
    stream of its own, which is a function of its parent's seed and of which fork it is.
    """

    _not_forked = ("_rng", "_stream", "_forks")
    _follows_seed = True

    def __init__(
        self,
        env: Env,
        benchmarks: Iterable[Any],
        rng: np.random.Generator | int | None = None,
        *,
        skip_errors: bool = False,
    ) -> None:
        self._suite = listed(benchmarks)
        super().__init__(env, benchmarks=self._suite, rng=rng, skip_errors=skip_errors)
        self.skip_errors = skip_errors
        try:
            self._rng: np.random.Generator | None = np.random.default_rng(rng)
        except (TypeError, ValueError):
            raise ArgumentError(f"rng must be a NumPy generator or a seed, not {rng!r}") from None
        self._stream = _derive(self._rng.bit_generator.state)
        self._forks = 0

    def _choose(self, seed: int | None) -> object:
        if seed is not None:  # Derived, since the environment draws from the seed itself.
            self._rng, self._stream, self._forks = None, _derive(seed), 0
        if self._rng is None:
            self._rng = np.random.default_rng(self._stream)
        if isinstance(self._suite, Dataset):
            return self._suite.random_benchmark(self._rng)
        return self._suite[self._rng.integers(len(self._suite))]

    def fork_attributes(self) -> dict[str, Any]:
        self._forks += 1
        stream = _derive(self._stream, self._forks)
        return {"_suite": self._suite, "_rng": None, "_stream": stream, "_forks": 0}


def _name(benchmark: object) -> str:
    return str(get_benchmark(benchmark) if isinstance(benchmark, Graph) else benchmark)


def _derive(*parts: object) -> int:
    """A seed of fixed size. NumPy's `spawn` keys grow with each generation of a chain of forks."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=16).digest())
