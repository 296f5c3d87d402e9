"""The file of `score --out`: a JSON line for each episode, from which a run resumes."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import importlib.metadata
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from relay_gym.agents.scoring.summary import Episode
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.core.storage import PathLike, read_text, storage_errors, write_file
from relay_gym.envs.base import MaskedEnv
from relay_gym.envs.state import as_json
from relay_gym.wrappers.forking import Env

FORMAT, VERSION = "relay-gym score", 1

_MARK = {"format": FORMAT, "version": VERSION}
_KEYS = ["return" if name == "total" else name for name in Episode._fields]
_NUMBER = int | float
_KINDS: dict[str, Any] = {
    "agent": str,
    "settings": dict,
    "seed": int,
    "group": str,
    "return": _NUMBER,
    "share_met": _NUMBER | None,
    "best_known": _NUMBER | None,
    "out_of_calls": bool,
    "compiler_calls": _NUMBER,
    "seconds": _NUMBER,
    "prompt_tokens": int | None,
    "completion_tokens": int | None,
}


@dataclasses.dataclass
class Page:
    """The episodes of one agent under one set of settings, by their seeds."""

    episodes: dict[int, Episode]
    write: Callable[[dict[str, Any]], None]

    def add(self, episode: Episode) -> None:
        self.episodes[episode.seed] = episode
        self.write(dict(zip(_KEYS, episode, strict=True)))


class Journal(contextlib.ExitStack):
    """Holds the file against other commands. Without a path it only keeps episodes in memory."""

    def __init__(self, path: PathLike | None) -> None:
        super().__init__()
        self._path = None if path is None else Path(path).expanduser()
        self._records: list[dict[str, Any]] = []
        self._file: BinaryIO | None = None
        self._pages: dict[str, Page] = {}

    def page(self, agent: str, settings: Mapping[str, Any], env: Env, digest: str) -> Page:
        """What the file has of this agent and these settings. Other lines are left as they are."""
        versions = _versions(env)
        if self._path is None:
            return Page({}, lambda fields: None)
        file = self._file = self._file or self._open(self._path)
        about = {"settings": as_json(settings), "versions": versions, "agent_hash": digest}
        found = [
            record
            for record in self._records
            if (record["agent"], record["settings"]) == (agent, about["settings"])
        ]
        for name, cause in ("agent_hash", "its file has changed"), ("versions", "versions differ"):
            if any(record.get(name) != about[name] for record in found):
                raise UsageError(
                    f"{self._path} holds episodes of {agent}, but {cause} since: name another file"
                )

        def write(fields: dict[str, Any]) -> None:
            with storage_errors("write", file.name):
                file.write(_line({**_MARK, "agent": agent, **fields, **about}))
                file.flush()

        episodes = {record["seed"]: Episode(*map(record.get, _KEYS)) for record in found}  # type: ignore[arg-type]
        return self._pages.setdefault(agent, Page(episodes, write))

    def _open(self, path: Path) -> BinaryIO:
        """A line that a kill cut short goes, and what an editor saved becomes plain again."""
        with storage_errors("write", path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = self._locked(path)
            self._records = _read(path)
            if (plain := b"".join(map(_line, self._records))) != path.read_bytes():
                write_file(path, plain)
                file = self._locked(path)
        return file

    def _locked(self, path: Path) -> BinaryIO:
        file = self.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another command is writing to {path}") from None
        return file


def _versions(env: Env) -> dict[str, str]:
    """Asking an environment for its compiler also starts that, so that no agent pays for it."""
    toolchain = env.unwrapped.state.toolchain if isinstance(env.unwrapped, MaskedEnv) else ""
    version = importlib.metadata.version
    return {"relay_gym": version("relay-gym"), "tvm": toolchain or version("apache-tvm")}


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _read(path: Path) -> list[dict[str, Any]]:
    lines, records = read_text(path, max_bytes=4 << 30).split("\n"), []
    opening = json.dumps(_MARK)[:-1]
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            is_cut_short = number == len(lines) and opening.startswith(line[: len(opening)])
            if is_cut_short or not line.strip():
                continue
            record = None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise UsageError(
                f"{path}, line {number} is not from `score`: move the file, or write elsewhere"
            )
        if (version := record.get("version")) != VERSION:
            raise FormatError(f"{path}, line {number} has version {version!r}, and not {VERSION}")
        for name, kind in _KINDS.items():
            if not isinstance(record.get(name), kind):
                raise FormatError(f"{path}, line {number}: {name!r} cannot be {record.get(name)!r}")
        records.append(record)
    return records
