"""A log of every transition, in SQLite."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import multiprocessing.util
import signal
import sqlite3
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relay_gym.core.errors import FormatError, StorageError, look_up, whole_number
from relay_gym.core.storage import PathLike, storage_errors
from relay_gym.envs.base import Info, MaskedEnv
from relay_gym.graph.ir import Graph
from relay_gym.graph.text import to_relay
from relay_gym.wrappers.base import Step, Wrapper
from relay_gym.wrappers.forking import Env

VERSION = 1

_APPLICATION_ID = int.from_bytes(b"RGym")
_SCHEMA = (
    "CREATE TABLE episodes (id TEXT PRIMARY KEY, benchmark TEXT, state TEXT, observations TEXT)",
    "CREATE TABLE transitions (id TEXT PRIMARY KEY, previous TEXT, episode TEXT, step INTEGER,"
    " action, reward REAL, terminated INTEGER, truncated INTEGER, observations TEXT)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)

Rows = list[tuple[str, tuple[Any, ...]]]  # Each row with the name of its table.


class SynchronousSqliteLogger(Wrapper):
    """Adds each reset and step to the database at `db_path`, with the named `observations`.

    Forks and other processes may write to the same database. Each transition names the one
    before it, so forks form a tree. Rows are committed when either limit is reached, at `flush`
    and `close`, and when the program ends.
    """

    def __init__(
        self,
        env: Env,
        db_path: PathLike,
        commit_frequency_in_seconds: float = 300,
        max_step_buffer_length: int = 5000,
        observations: Iterable[str] = (),
    ) -> None:
        self._names = (observations,) if isinstance(observations, str) else tuple(observations)
        super().__init__(
            env,
            db_path=db_path,
            commit_frequency_in_seconds=commit_frequency_in_seconds,
            max_step_buffer_length=max_step_buffer_length,
            observations=self._names,
        )
        for name in self._names:
            look_up("observation", name, getattr(env.unwrapped, "views", {}))
        most_rows = whole_number("max_step_buffer_length", max_step_buffer_length, 0)
        self._writer = _Writer(Path(db_path).absolute(), commit_frequency_in_seconds, most_rows)
        self._episode: str | None = None
        self._previous: str | None = None
        self._steps = 0

    def _after_reset(self, observation: Any, info: Info) -> tuple[Any, Info]:
        self._begin(info.get("benchmark"))
        return observation, info

    def step(self, action: Any) -> Step:
        if self._episode is None:  # The wrapper was put on in the middle of an episode.
            self._begin(getattr(self, "benchmark", None))
        observation, reward, terminated, truncated, info = self.env.step(action)
        previous, self._previous = self._previous, uuid.uuid4().hex
        self._steps += 1
        taken = int(action) if isinstance(action, int | np.integer) else _json(action)
        place = self._previous, previous, self._episode, self._steps
        outcome = float(reward), bool(terminated), bool(truncated), self._observed()
        self._writer.add("transitions", (*place, taken, *outcome))
        return observation, reward, terminated, truncated, info

    def flush(self) -> None:
        """Commit the waiting rows of this environment and of its forks."""
        self._writer.flush()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            super().close()

    def fork_attributes(self) -> dict[str, Any]:
        return {"_writer": self._writer, "_names": self._names}

    def _begin(self, benchmark: object) -> None:
        state = self.state.to_json() if isinstance(self.unwrapped, MaskedEnv) else None
        self._episode, self._previous, self._steps = uuid.uuid4().hex, None, 0
        uri = None if benchmark is None else str(benchmark)
        self._writer.add("episodes", (self._episode, uri, state, self._observed()))

    def _observed(self) -> str | None:
        return _json({name: self.observe(name) for name in self._names}) if self._names else None


class _Writer:
    """The rows that wait, for an environment and all its forks. It holds no connection open."""

    def __init__(self, path: Path, seconds: float, most_rows: int) -> None:
        self._path, self._seconds, self._most_rows = path, seconds, most_rows
        self._rows: Rows = []
        self._lock = threading.RLock()
        self._due = time.monotonic() + seconds
        with storage_errors("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with _transaction(path):
            pass  # An unusable file is refused now, not after an hour of steps.
        weakref.finalize(self, _commit, path, self._rows)
        if multiprocessing.parent_process():
            _commit_when_the_worker_ends(path, self._rows)

    def add(self, table: str, row: tuple[Any, ...]) -> None:
        with self._lock:
            self._rows.append((table, row))
            if len(self._rows) >= self._most_rows or time.monotonic() >= self._due:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            _commit(self._path, self._rows)
            self._due = time.monotonic() + self._seconds

    def __reduce__(self) -> tuple[Any, ...]:
        self.flush()
        return _Writer, (self._path, self._seconds, self._most_rows)


def _commit_when_the_worker_ends(path: Path, rows: Rows) -> None:
    """A worker of `multiprocessing` skips `atexit`, and gets SIGTERM when its parent ends."""

    def commit() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _commit(path, rows)

    multiprocessing.util.Finalize(None, commit, exitpriority=0)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _commit(path: Path, rows: Rows) -> None:
    if rows:
        with _transaction(path) as database:
            for table, row in rows:  # A child of os.fork may have written the same row.
                marks = ", ".join("?" * len(row))
                database.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row)
        rows.clear()


@contextlib.contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """A transaction on a log of this version, which is made if the file is new."""
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _SCHEMA:
                    database.execute(statement)
            if database.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise FormatError(f"{path} is a database, but not a relay-gym transition log")
            if (found := database.execute("PRAGMA user_version").fetchone()[0]) != VERSION:
                raise FormatError(f"{path} has version {found}; this relay-gym writes {VERSION}")
            yield database
    except sqlite3.Error as error:
        raise StorageError(f"cannot write {path}: {error}") from None


def _json(value: object) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> object:
    """What stands in JSON for a value that it lacks."""
    if isinstance(value, Graph):
        return to_relay(value)
    if hasattr(value, "is_multigraph"):  # NetworkX, in its node-link form.
        nodes = [{**facts, "id": node} for node, facts in value.nodes.items()]
        edges = [dict(zip(("source", "target", "key"), edge, strict=False)) for edge in value.edges]
        kind = {"directed": value.is_directed(), "multigraph": value.is_multigraph()}
        return {**kind, "graph": value.graph, "nodes": nodes, "edges": edges}
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if hasattr(value, "tolist") else str(value)
