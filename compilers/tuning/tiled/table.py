"""The table of measured tilings: a CSV file with a row for each, compressed if it ends in `.gz`."""

from __future__ import annotations

import csv
import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.space import Cpu
from relay_gym.core.errors import FormatError
from relay_gym.core.storage import PathLike, read_text, storage_errors, write_file

VERSION = 1

_PARTS: dict[str, Any] = {"cpu": Cpu, "kernel": Profile, "tiling": Tiling}
_COLUMNS = (
    *("version", "race", "benchmark", "processor"),
    *(f"{part}_{field}" for part, kind in _PARTS.items() for field in kind._fields),
    "seconds",
)


class Race(NamedTuple):
    """Tilings of one kernel that were timed in turns. Times compare well only within a race."""

    benchmark: str
    processor: str
    cpu: Cpu
    profile: Profile
    times: Mapping[Tiling, float]
    """Seconds."""


def save_table(path: PathLike, races: Iterable[Race]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_COLUMNS)
    for number, (benchmark, processor, cpu, profile, times) in enumerate(races):
        for tiling, seconds in times.items():
            cells = (x if isinstance(x, str) else int(x) for x in (*cpu, *profile, *tiling))
            writer.writerow([VERSION, number, benchmark, processor, *cells, f"{seconds:.4g}"])
    content = text.getvalue().encode()
    write_file(path, gzip.compress(content, mtime=0) if Path(path).suffix == ".gz" else content)


def load_table(path: PathLike) -> list[Race]:
    try:
        if Path(path).suffix == ".gz":
            with storage_errors("read", path):
                text = gzip.decompress(Path(path).read_bytes()).decode()
        else:
            text = read_text(path)
        rows = csv.DictReader(io.StringIO(text.strip()))
        if missing := [name for name in _COLUMNS if name not in (rows.fieldnames or ())]:
            raise ValueError(f"it has no column {missing[0]}")
        return [_race(list(group)) for _, group in itertools.groupby(rows, lambda r: r["race"])]
    except (ValueError, AttributeError, EOFError, csv.Error, zlib.error) as error:
        raise FormatError(f"{path} is not a table of tilings: {error}") from None


def _race(rows: list[dict[str, str]]) -> Race:
    def part(row: dict[str, str], name: str) -> Any:
        kind = _PARTS[name]
        types = ((field, type(kind._field_defaults.get(field, 0))) for field in kind._fields)
        cells = ((row[f"{name}_{field}"].strip(), of) for field, of in types)
        return kind(*(cell if of is str else of(int(cell)) for cell, of in cells))

    if (version := int(rows[0]["version"])) != VERSION:
        raise ValueError(f"it has version {version}, and this relay-gym reads version {VERSION}")
    times = {part(row, "tiling"): float(row["seconds"]) for row in rows}
    if not all(0 < seconds < float("inf") for seconds in times.values()):
        raise ValueError(f"a time in race {rows[0]['race']} is not above 0")
    first = rows[0]
    return Race(
        first["benchmark"], first["processor"], part(first, "cpu"), part(first, "kernel"), times
    )
