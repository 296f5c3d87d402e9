"""Programs in files. One that a fault's record lies beside is a regression test."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.loading import program_files
from relay_gym.compilers.oracle.signatures import normalised
from relay_gym.core.errors import FormatError, UsageError, whole_number
from relay_gym.core.storage import PathLike, read_record, read_text

FAULT_FORMAT = "relay-gym fault", 1
KNOWN_FAULTS = Path(__file__).with_name("known-faults")
"""The suite that ships with relay-gym. Its name stands for it wherever no such file exists."""


class Fault(NamedTuple):
    """What was stored with a reproducer."""

    signature: str
    blamed: str
    place: str
    pipeline: Pipeline
    seed: int
    inputs: Path | None
    cause: str
    """A name that the records of one cause share, or ""."""
    also: tuple[str, ...]
    """Other signatures that the same mistake has, in other operators."""


def programs_in(paths: Iterable[PathLike], run_python: bool = False) -> list[Path]:
    """Each file, and the programs in each folder. A campaign with no faults holds none."""
    programs = []
    for path in map(Path, paths):
        if str(path) == KNOWN_FAULTS.name and not path.exists():
            path = KNOWN_FAULTS
        found = program_files(path, run_python) if path.is_dir() else [path]
        found = [file for file in found if file == path or not _is_a_reproducers_script(file)]
        if not found and not (path / "campaign.sqlite").exists():
            raise UsageError(f"{path} holds no .relay or .onnx files")
        programs += found
    return programs


def _is_a_reproducers_script(path: Path) -> bool:
    twin = path.with_stem("program") if path.stem == "reproduce" else path
    return path.suffix == ".py" and twin.with_suffix(".relay").exists()


def fault_beside(program: Path) -> Fault | None:
    """A campaign's `program.relay` has `fault.json` and `inputs.npz`; `NAME.relay` `NAME.json`.

    A damaged record is an error, since the program might pass without its pipeline.
    """
    of_a_group = program.name.lower() == "program.relay"
    path = _beside(program, "fault" if of_a_group else program.stem, "json")
    inputs = _beside(program, "inputs" if of_a_group else program.stem, "npz")
    if not path and of_a_group and (program.resolve().parent / "../../campaign.sqlite").exists():
        raise FormatError(f"{program} has lost its fault.json: resume its campaign to write it")
    if not path or (not of_a_group and _is_a_users_own(path)):
        return None
    record = read_record(path, *FAULT_FORMAT)
    try:
        return Fault(
            normalised(str(record["signature"])),
            str(record.get("blamed", "")),
            str(record.get("place", "")),
            Pipeline(**record["pipeline"]),
            whole_number("seed", record.get("seed", 0), 0),
            inputs,
            str(record.get("cause", "")),
            tuple(map(str, record.get("also", ()))),
        )
    except KeyError as error:
        raise FormatError(f"{path} has no {error}") from None
    except (TypeError, UsageError) as error:
        raise FormatError(f"{path} cannot be used: {error}") from None


def _beside(program: Path, stem: str, suffix: str) -> Path | None:
    """The file of that name, with its suffix in any letter case."""
    suffixes = map("".join, itertools.product(*zip(suffix, suffix.upper(), strict=True)))
    names = itertools.product((stem, stem.upper(), stem.lower()), suffixes)
    return next(filter(Path.is_file, (program.with_name(".".join(n)) for n in names)), None)


def _is_a_users_own(path: Path) -> bool:
    """Whether it is whole JSON about something else, such as a model's configuration."""
    try:
        content = json.loads(text := read_text(path))
    except (ValueError, RecursionError):
        return False
    has_our_keys = isinstance(content, dict) and {"signature", "pipeline"} <= content.keys()
    return bool(content) and not has_our_keys and FAULT_FORMAT[0] not in text
