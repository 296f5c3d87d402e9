"""A campaign's record: an SQLite file in which each change is whole or absent."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.coverage import Coverage, by_file
from relay_gym.compilers.oracle import Report
from relay_gym.compilers.runtime.tasks import Verdict
from relay_gym.core.errors import FormatError, StorageError, UsageError
from relay_gym.core.storage import storage_errors
from relay_gym.fuzz.causes import Cause
from relay_gym.fuzz.reach import Reach
from relay_gym.fuzz.reduction import Case
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.text import parse, to_relay

FILE = "campaign.sqlite"

_VERSION_1 = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE trials (
    number INTEGER PRIMARY KEY, seconds REAL, verdict TEXT, symptom TEXT, triggered TEXT
);
CREATE TABLE symptoms (symptom TEXT PRIMARY KEY, found TEXT, cause TEXT);
CREATE TABLE causes (number INTEGER PRIMARY KEY, cause TEXT UNIQUE, reduced TEXT, elsewhere TEXT);
"""
_VERSION_2 = """
CREATE TABLE builds (build INTEGER PRIMARY KEY, backend TEXT, blocks INTEGER, files TEXT);
CREATE TABLE reached (build INTEGER, seconds REAL, sites BLOB);
CREATE TABLE kept (number INTEGER PRIMARY KEY, program TEXT, pipeline TEXT, merit REAL);
"""
_VERSION_3 = "ALTER TABLE causes ADD COLUMN mended INTEGER NOT NULL DEFAULT 0;"
_MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)
VERSION = len(_MIGRATIONS)


class Group(NamedTuple):
    """The faults that reduce to one signature."""

    number: int
    case: Case
    elsewhere: Mapping[str, str]
    """The verdicts on the reduced program under other pipelines."""
    symptoms: tuple[str, ...]
    times: tuple[float, ...]
    """For each graph that showed it: the seconds since the campaign began."""
    mended: bool = False
    """Whether an earlier build of TVM had it, and the latest does not."""


class Kept(NamedTuple):
    """A program to mutate."""

    graph: Graph
    pipeline: Pipeline | None
    merit: float
    """How much it was the first to reach."""


class Summary(NamedTuple):
    """A campaign so far, however often it was resumed."""

    settings: Mapping[str, str]
    seconds: float
    verdicts: Counter[str]
    triggered: Counter[str]
    """For each pass, the graphs that it rewrote."""
    groups: list[Group]
    coverage: Sequence[Reach] = ()
    """One for each back end whose coverage was ever recorded."""
    causes: Sequence[Cause] = ()
    """The groups, merged by evidence. New causes come first."""

    @property
    def graphs(self) -> int:
        return self.verdicts.total()

    @property
    def faults(self) -> list[Group]:
        """The groups that the latest build has."""
        return [group for group in self.groups if not group.mended]

    def groups_of(self, cause: Cause) -> list[Group]:
        return [self.groups[number - 1] for number in cause.groups]


class Store:
    """One process at a time holds it open, and its threads may share it.

    A trial has a symptom if it failed. The first case of each symptom is kept until its reduction
    has named the cause, which is "" if it showed no fault again. Such a symptom, and one whose
    cause has been mended, is new again when it comes back.
    """

    def __init__(self, folder: Path, settings: Mapping[str, str]) -> None:
        """Opens the campaign in `folder`, which must have these settings, or starts one."""
        self._path, self._lock = folder / FILE, threading.Lock()
        with storage_errors("write", folder):
            folder.mkdir(parents=True, exist_ok=True)
            is_alone = all(path.name.startswith(FILE) for path in folder.iterdir())
            if not (is_alone or self._path.exists()):
                raise UsageError(f"{folder} holds other files and no campaign: name a new folder")
        with self._errors():
            self._db = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
        try:
            self._start(settings, is_alone)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def add_trial(
        self, number: int, seconds: float, case: Case, symptom: str, triggered: tuple[str, ...]
    ) -> bool:
        """Returns whether its symptom is a new one."""
        with self._transaction() as db:
            row = number, seconds, str(case.report.verdict), symptom, " ".join(triggered)
            db.execute("INSERT INTO trials VALUES (?, ?, ?, ?, ?)", row)
            known = (
                "SELECT 1 FROM symptoms LEFT JOIN causes USING (cause)"
                " WHERE symptom = ? AND cause IS NOT '' AND mended IS NOT 1"
            )
            if is_new := bool(symptom and not db.execute(known, [symptom]).fetchone()):
                db.execute("REPLACE INTO symptoms VALUES (?, ?, NULL)", [symptom, _encoded(case)])
        return is_new

    def add_cause(self, symptom: str, cause: str, case: Case, elsewhere: Mapping[str, str]) -> None:
        """A cause keeps the first case that is given for it, unless that has been mended."""
        with self._transaction() as db:
            db.execute("UPDATE symptoms SET cause = ? WHERE symptom = ?", [cause, symptom])
            if cause:
                row = cause, _encoded(case), json.dumps(elsewhere)
                db.execute(
                    "INSERT INTO causes VALUES (NULL, ?1, ?2, ?3, 0) ON CONFLICT (cause)"
                    " DO UPDATE SET (reduced, elsewhere, mended) = (?2, ?3, 0) WHERE mended",
                    row,
                )
                db.execute("INSERT OR IGNORE INTO symptoms VALUES (?, NULL, ?)", [cause, cause])

    def causes(self) -> dict[str, Case]:
        """The reduced case of each, mended or not."""
        rows = self._rows("SELECT cause, reduced FROM causes ORDER BY number")
        return {cause: _decoded(reduced) for cause, reduced in rows}

    def set_mended(self, cause: str, mended: bool) -> None:
        with self._transaction() as db:
            db.execute("UPDATE causes SET mended = ? WHERE cause = ?", [mended, cause])

    def reopen(self, cause: str, case: Case) -> None:
        """Have it reduced again, with the result in place of its case."""
        with self._transaction() as db:
            db.execute("UPDATE causes SET mended = 1 WHERE cause = ?", [cause])
            db.execute("REPLACE INTO symptoms VALUES (?, ?, NULL)", [cause, _encoded(case)])

    def build(self) -> tuple[str, int]:
        """The build of TVM that it last ran on, or "" if unknown, and that build's first trial."""
        settings = dict(self._rows("SELECT name, value FROM settings"))
        return settings.get("build", ""), int(settings.get("first trial", 0))

    def set_build(self, build: str, first_trial: int) -> None:
        with self._transaction() as db:
            rows = ("build", build), ("first trial", first_trial)
            db.executemany("REPLACE INTO settings VALUES (?, ?)", rows)

    def resume_coverage(self, coverage: Coverage) -> int:
        """Give it what earlier runs reached in its build of TVM. Returns the build's number."""
        row = coverage.backend, coverage.sites.blocks, json.dumps(coverage.sites.files)
        with self._transaction() as db:
            same = "SELECT build FROM builds WHERE (backend, blocks, files) = (?, ?, ?)"
            found = db.execute(same, row).fetchone()
            new = "INSERT INTO builds VALUES (NULL, ?, ?, ?)"
            build: int = found[0] if found else db.execute(new, row).lastrowid or 0
        for _, sites in self._reached(build):
            coverage.add(sites)
        return build

    def add_reached(self, build: int, seconds: float, sites: Sequence[int]) -> None:
        with self._transaction() as db:
            row = build, seconds, np.array(sites, "<u4").tobytes()
            db.execute("INSERT INTO reached VALUES (?, ?, ?)", row)

    def add_kept(self, kept: Kept) -> None:
        pipeline = json.dumps(kept.pipeline and dataclasses.asdict(kept.pipeline))
        with self._transaction() as db:
            row = to_relay(kept.graph), pipeline, kept.merit
            db.execute("INSERT INTO kept VALUES (NULL, ?, ?, ?)", row)

    def kept(self) -> list[Kept]:
        rows = self._rows("SELECT program, pipeline, merit FROM kept ORDER BY number")
        return [
            Kept(parse(program), (fields := json.loads(pipeline)) and Pipeline(**fields), merit)
            for program, pipeline, merit in rows
        ]

    def trial_numbers(self) -> set[int]:
        return {number for (number,) in self._rows("SELECT number FROM trials")}

    def unreduced(self) -> dict[str, Case]:
        rows = self._rows("SELECT symptom, found FROM symptoms WHERE cause IS NULL")
        return {symptom: _decoded(found) for symptom, found in rows}

    def reduced(self) -> dict[str, Case]:
        """By symptom, the reduced case of its cause."""
        rows = self._rows(
            "SELECT symptom, reduced FROM symptoms JOIN causes USING (cause) WHERE NOT mended"
        )
        return {symptom: _decoded(reduced) for symptom, reduced in rows}

    def summary(self) -> Summary:
        """A failure that did not show again counts as inconclusive."""
        trials = self._rows(
            "SELECT seconds, CASE cause WHEN '' THEN 'inconclusive' ELSE verdict END, triggered,"
            " cause, symptom FROM trials LEFT JOIN symptoms USING (symptom) ORDER BY seconds"
        )
        groups: list[Group] = []
        for cause, reduced, elsewhere, mended in self._rows(
            "SELECT cause, reduced, elsewhere, mended FROM causes ORDER BY number"
        ):
            if (case := _decoded(reduced)).report.verdict.is_fault:
                own = [trial for trial in trials if trial[3] == cause]
                symptoms, times = tuple({t[4]: 0 for t in own}), tuple(t[0] for t in own)
                details = json.loads(elsewhere), symptoms, times, bool(mended)
                groups.append(Group(len(groups) + 1, case, *details))
        return Summary(
            dict(self._rows("SELECT name, value FROM settings")),
            trials[-1][0] if trials else 0.0,
            Counter(trial[1] for trial in trials),
            Counter(name for trial in trials for name in trial[2].split()),
            groups,
            list(self._coverage()),
        )

    def _coverage(self) -> Iterator[Reach]:
        """If a back end's TVM has been rebuilt, only the latest build counts."""
        latest = "SELECT max(build), backend, blocks, files FROM builds GROUP BY backend"
        for build, backend, blocks, files in self._rows(latest):
            if rows := self._reached(build):
                times, sites = zip(*rows, strict=True)
                totals = itertools.accumulate(int(np.sum(new < blocks)) for new in sites)
                shares = by_file(json.loads(files), np.concatenate(sites))
                yield Reach(backend, shares, tuple(zip(times, totals, strict=True)))

    def _reached(self, build: int) -> list[tuple[float, Array]]:
        query = "SELECT seconds, sites FROM reached WHERE build = ? ORDER BY seconds"
        return [(time, np.frombuffer(sites, "<u4")) for time, sites in self._rows(query, build)]

    def _start(self, settings: Mapping[str, str], is_alone: bool) -> None:
        """An empty record with nothing beside it is what a full disk leaves of a first start."""
        with self._transaction() as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.executescript("BEGIN EXCLUSIVE; ROLLBACK;")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            is_new = not db.execute("SELECT 1 FROM sqlite_master").fetchone()
            if is_new and not is_alone:
                raise FormatError(
                    f"{self._path} is empty, and holds no campaign: name a new folder"
                )
            if not (is_new or 0 < version <= VERSION):
                raise FormatError(
                    f"{self._path} has version {version}, and this relay-gym reads 1 to {VERSION}"
                )
            if not is_new:  # A stranger's database fails here, before it is changed.
                db.execute("SELECT 1 FROM settings, trials, symptoms, causes LIMIT 0")
            if changes := "".join(_MIGRATIONS[version:]):
                db.executescript(f"BEGIN; {changes} PRAGMA user_version = {VERSION}; COMMIT;")
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
            db.executemany("INSERT OR IGNORE INTO settings VALUES (?, ?)", settings.items())
            for name, value in db.execute("SELECT name, value FROM settings").fetchall():
                if settings.get(name, value) != value:
                    raise UsageError(
                        f"the campaign in {self._path.parent} has the {name} {value}, not"
                        f" {settings[name]}: resume it with that, or name a new folder"
                    )

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._transaction() as db:
            return db.execute(query, values).fetchall()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._errors(), self._db:
            yield self._db

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UsageError(f"another campaign is running in {self._path.parent}") from None
            raise StorageError(f"cannot use {self._path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise FormatError(f"{self._path} is not a whole campaign: {error}") from None


def _encoded(case: Case) -> str:
    pipeline, report = dataclasses.asdict(case.pipeline), dataclasses.asdict(case.report)
    return json.dumps([to_relay(case.graph), pipeline, case.seed, report])


def _decoded(text: str) -> Case:
    program, pipeline, seed, report = json.loads(text)
    report["verdict"] = Verdict(report["verdict"])
    return Case(parse(program), Pipeline(**pipeline), seed, Report(**report))
