"""Record the sites that a thread's jobs reach."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
import threading
import warnings
from collections.abc import Iterator

import numpy as np

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.backends.running import execute, task_runner
from relay_gym.compilers.coverage.sites import CoverageUnavailable, Sites, sites_of
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Limits, Outcome, Task
from relay_gym.core.errors import Notice
from relay_gym.core.storage import storage_errors
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.reference import bind, random_inputs

_REACHED = 2


class Coverage:
    """The sites of one back end that have been reached so far. Threads may share it.

    Only the others are watched, so that a job which finds nothing new costs next to nothing.
    """

    def __init__(self, backend: str = "relax") -> None:
        """Raises `CoverageUnavailable` where the platform does not allow it."""
        self.backend = backend
        self.sites: Sites = sites_of(backend)
        self._seen = np.zeros(len(self.sites), bool)
        self._lock = threading.Lock()

    @property
    def reached(self) -> Array:
        return np.flatnonzero(self._seen)

    @property
    def blocks(self) -> int:
        return int(np.count_nonzero(self._seen[: self.sites.blocks]))

    @property
    def lines(self) -> int:
        return int(np.count_nonzero(self._seen[self.sites.blocks :]))

    def add(self, sites: Array) -> Array:
        """Take sites as reached, and return those that were not yet."""
        with self._lock:
            new: Array = sites[~self._seen[sites]]
            self._seen[new] = True
        return new

    @contextlib.contextmanager
    def recording(self, fresh: bool = False) -> Iterator[list[int]]:
        """Watch this thread's jobs. The list gets the sites that they are the first to reach.

        With `fresh`, each has a new worker, so that none depends on what ran before.
        """
        new: list[int] = []
        outer = task_runner.get(current_pool().run)

        def run(task: Task) -> Outcome:
            if task.backend.name != self.backend:
                return outer(task)
            with storage_errors("write", "a temporary file"), tempfile.NamedTemporaryFile() as file:
                file.write(self._seen.data)
                file.flush()
                traced = self.sites.traced(task, file.name)
                outcome = outer(dataclasses.replace(traced, fresh=fresh or task.fresh))
                marks = np.fromfile(file.name, "u1")
            new.extend(self.add(np.flatnonzero(marks == _REACHED)).tolist())
            return outcome

        token = task_runner.set(run)
        try:
            yield new
        finally:
            task_runner.reset(token)


def coverage_if_possible(backend: str) -> Coverage | None:
    """Where the platform does not allow it, a notice says why."""
    try:
        return Coverage(backend)
    except CoverageUnavailable as error:
        warnings.warn(f"going on without coverage: {error}", Notice, stacklevel=1)
        return None


def blocks_reached(
    graph: Graph,
    pipeline: Pipeline = Pipeline(),  # noqa: B008  (it is immutable)
    limits: Limits | None = None,
    *,
    steady: bool = False,
) -> Array:
    """The ascending numbers of the blocks that compiling and running the graph reaches.

    If TVM fails, they are those up to the failure. A few differ between equal calls, since TVM
    hashes addresses and sets some things up only once. `steady` leaves out nearly all of those.
    """
    coverage = Coverage(pipeline.backend)
    with coverage.recording(fresh=steady):
        execute(graph, bind(graph, random_inputs(graph)), pipeline, limits)
    reached = coverage.reached
    blocks: Array = reached[reached < coverage.sites.blocks]
    return blocks[coverage.sites.steady[blocks]] if steady else blocks
