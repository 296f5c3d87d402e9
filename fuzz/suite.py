"""Programs in files. One that a fault's record lies beside is a regression test."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.loading import program_files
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
    """A campaign's `program.relay` has `fault.json` and `inputs.npz`; `NAME.relay` `NAME.json`."""
    path, inputs = program.with_name("fault.json"), program.with_name("inputs.npz")
    if program.name != "program.relay":
        path, inputs = program.with_suffix(".json"), program.with_suffix(".npz")
    if not path.is_file() or f'"{FAULT_FORMAT[0]}"' not in read_text(path):
        return None
    record = read_record(path, *FAULT_FORMAT)
    try:
        return Fault(
            str(record["signature"]),
            str(record.get("blamed", "")),
            str(record.get("place", "")),
            Pipeline(**record["pipeline"]),
            whole_number("seed", record.get("seed", 0), 0),
            inputs if inputs.exists() else None,
            str(record.get("cause", "")),
        )
    except KeyError as error:
        raise FormatError(f"{path} has no {error}") from None
    except (TypeError, UsageError) as error:
        raise FormatError(f"{path} cannot be used: {error}") from None
