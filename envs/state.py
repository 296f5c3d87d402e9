"""The record of an episode, and its two file formats."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import numbers
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from relay_gym.core.csv_text import csv_rows
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.core.storage import PathLike, read_text, write_file

VERSION = 1

_FIELDS: dict[str, Any] = {
    "version": int,
    "env_id": str,
    "benchmark": str,
    "settings": dict,
    "seed": int,
    "memory": list,
    "actions": list,
    "reward": int | float,
    "toolchain": str,
}
_PYTHON_OBJECT = "python_object"
_SPECIAL_STARTS = ("=", "+", "-", "@", "'", '"')


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvState:
    """An episode so far: all that `env.apply` needs to replay it, and the reward it earned.

    `settings` are kept as JSON values. Any other object, such as a user's reward function,
    becomes `{"python_object": NAME}`: the name is compared, and never imported.
    """

    env_id: str
    benchmark: str = ""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    seed: int = 0
    memory: tuple[str, ...] = ()
    actions: tuple[int, ...] = ()
    reward: float = 0.0
    toolchain: str = ""

    def __post_init__(self) -> None:
        vars(self).update(
            settings=as_json(self.settings),
            seed=int(self.seed),
            memory=tuple(self.memory),
            actions=tuple(map(int, self.actions)),
            reward=float(self.reward),
        )

    @property
    def python_objects(self) -> dict[str, str]:
        """The settings that hold something that a file cannot, each with that thing's name."""
        return {key: name for key, value in self.settings.items() for name in _names_in(value)}

    def check_fits(self, env_id: str, settings: Mapping[str, Any]) -> None:
        """Raise unless the state comes from this environment with these settings."""
        if env_id != self.env_id:
            raise UsageError(f"the state comes from {self.env_id}, not from {env_id}")
        ours, theirs = self.settings, as_json(settings)
        if ours != theirs:
            differences = [
                f"{key} is {ours.get(key)!r} in the state and {theirs.get(key)!r} here"
                for key in {**ours, **theirs}
                if key not in ours or key not in theirs or ours[key] != theirs[key]
            ]
            raise UsageError(f"the state has other settings: {'; '.join(differences)}")

    def to_json(self) -> str:
        """One line of JSON."""
        return json.dumps(self._record())

    @classmethod
    def from_json(cls, text: str) -> EnvState:
        """The inverse of `to_json`."""
        return _from_record(_parse_json(text))

    def save(self, path: PathLike) -> None:
        """Write a file with this one state, as `save_states` does."""
        save_states(path, [self])

    def _record(self) -> dict[str, Any]:
        return {"version": VERSION, **vars(self)}


def save_states(path: PathLike, states: Iterable[EnvState]) -> None:
    """Write CSV if `path` ends in `.csv`, and JSON Lines otherwise."""
    if Path(path).suffix.lower() != ".csv":
        write_file(path, "".join(f"{state.to_json()}\n" for state in states))
        return
    text = io.StringIO()
    writer = csv.DictWriter(text, _FIELDS)
    writer.writeheader()
    for state in states:
        writer.writerow({name: _to_cell(value) for name, value in state._record().items()})
    write_file(path, text.getvalue())


def load_states(path: PathLike) -> list[EnvState]:
    """The states in a JSON Lines or CSV file. Its content tells which it is.

    A benchmark whose name starts with "./" is a file beside this one.
    """
    text = re.sub(r"(?m)^(```|#|//).*", "", read_text(path))  # Fences and comments, as pasted.
    reader = _json_records if text.lstrip().startswith(("{", "[")) else _csv_records
    states: list[EnvState] = []
    try:
        for record in reader(text):
            if (state := _from_record(record)).benchmark.startswith("./"):
                beside = Path(path).expanduser().resolve().parent / state.benchmark
                state = dataclasses.replace(state, benchmark=beside.as_uri())
            states.append(state)
    except (FormatError, csv.Error) as error:
        raise FormatError(f"{path}, state {len(states) + 1}: {error}") from None
    return states


def as_json(value: Any) -> Any:
    """Settings as JSON values. Any other object is only named."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return as_json(value.tolist())
    named = value if hasattr(value, "__qualname__") else type(value)
    return {_PYTHON_OBJECT: f"{getattr(named, '__module__', '')}.{named.__qualname__}"}


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and _PYTHON_OBJECT in value:
        yield str(value[_PYTHON_OBJECT])
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names_in(item)


def _from_record(record: object) -> EnvState:
    if not isinstance(record, dict) or "version" not in record:
        raise FormatError("this is not a relay-gym state: it has no version")
    if record["version"] != VERSION:
        raise FormatError(f"it has version {record['version']!r}; this relay-gym reads {VERSION}")
    for name, kind in _FIELDS.items():
        if name not in record:
            raise FormatError(f"{name!r} is missing")
        if not isinstance(record[name], kind) or isinstance(record[name], bool):
            raise FormatError(f"{name!r} cannot be {record[name]!r:.60}")
    for name, kind, what in ("actions", int, "whole numbers"), ("memory", str, "strings"):
        if any(type(item) is not kind for item in record[name]):
            raise FormatError(f"{name!r} must hold {what} only")
    if record["seed"] < 0:
        raise FormatError("'seed' cannot be negative")
    try:
        return EnvState(**{name: record[name] for name in _FIELDS if name != "version"})
    except (OverflowError, RecursionError) as error:
        raise FormatError(f"a value is too large: {error}") from None


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not valid JSON: {error}") from None


def _json_records(text: str) -> Iterator[Any]:
    """JSON Lines, and what editors make of it: indented objects, or one list of them."""
    decoder, position = json.JSONDecoder(), 0
    while position < len(text):
        if text[position].isspace():
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"not valid JSON: {error}") from None
        yield from value if isinstance(value, list) else [value]


def _to_cell(value: Any) -> str:
    """Text that a spreadsheet might run or change becomes an apostrophe and a JSON string."""
    if not isinstance(value, str):
        return json.dumps(value)
    plain = value.isprintable() and value == value.strip() and not value.startswith(_SPECIAL_STARTS)
    return value if plain else f"'{json.dumps(value)}"


def _from_cell(name: str, cell: str) -> Any:
    if _FIELDS[name] is str and not cell.startswith(("'", '"')):
        return cell
    cell = cell.removeprefix("'")
    try:
        return _parse_json(cell.replace(",", ".") if name == "reward" else cell)
    except FormatError:
        raise FormatError(f"{name!r} cannot be {cell!r:.60}") from None


def _csv_records(text: str) -> Iterator[dict[str, Any]]:
    if text.strip() and "env_id" not in text.lower():
        raise FormatError("this is neither JSON Lines nor CSV with an env_id column")
    for row in csv_rows(text, "env_id"):
        yield {name: _from_cell(name, cell) for name, cell in row.items() if name in _FIELDS}
