"""The table of measured tilings: a CSV file with a row for each, compressed if it ends in `.gz`."""

from __future__ import annotations

import csv
import functools
import gzip
import io
import math
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled.profiles import Profile
from relay_gym.compilers.tuning.tiled.space import Cpu, is_tiling_of
from relay_gym.core.csv_text import csv_rows
from relay_gym.core.errors import FormatError
from relay_gym.core.storage import PathLike, read_text, storage_errors, write_file

VERSION = 1

_PARTS: dict[str, Any] = {"cpu": Cpu, "kernel": Profile, "tiling": Tiling}
_COLUMNS = (
    *("version", "race", "benchmark", "processor"),
    *(f"{part}_{field}" for part, kind in _PARTS.items() for field in kind._fields),
    "seconds",
)
_MARK = "tiling_algorithm"


class Race(NamedTuple):
    """Tilings of one kernel that were timed in turns. Times compare well only within a race."""

    benchmark: str
    processor: str
    cpu: Cpu
    profile: Profile
    times: dict[Tiling, float]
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
    """The rows may be in any order."""
    races: dict[int, Race] = {}
    place = ""
    try:
        if Path(path).suffix == ".gz":
            with storage_errors("read", path):
                text = gzip.decompress(Path(path).read_bytes()).decode()
        else:
            text = read_text(path)
        if _MARK not in text.lower():
            raise KeyError(_MARK)
        for number, row in enumerate(csv_rows(text, _MARK), 1):
            place, new = f", in row {number}", _race(row)
            if (race := races.setdefault(int(row["race"]), new))[:-1] != new[:-1]:
                raise ValueError(f"race {row['race']} has two kernels or CPUs")
            race.times.update(new.times)
    except KeyError as error:
        raise FormatError(f"{path} is not a table of tilings: {error} is missing{place}") from None
    except (ValueError, EOFError, csv.Error, zlib.error) as error:
        raise FormatError(f"{path} is not a table of tilings: {error}{place}") from None
    return list(races.values())


def _race(row: dict[str, str]) -> Race:
    if (version := int(row["version"])) != VERSION:
        raise ValueError(f"it has version {version}, and this relay-gym reads version {VERSION}")
    cpu, profile, tiling = (
        _part(kind, tuple(row[f"{name}_{field}"] for field in kind._fields))
        for name, kind in _PARTS.items()
    )
    if not 0 < (seconds := float(row["seconds"].replace(",", "."))) < math.inf:
        raise ValueError(f"{row['seconds']} is no time")
    if min(*cpu, profile.batch, profile.rows, profile.columns) < 1 or min(profile) < 0:
        raise ValueError("a size is too small")
    if not is_tiling_of(profile, tiling, cpu):
        raise ValueError(f"the kernel has no {tiling}")
    return Race(row["benchmark"], row["processor"], cpu, profile, {tiling: seconds})


@functools.lru_cache(maxsize=256)
def _part(kind: Any, cells: tuple[str, ...]) -> Any:
    types = (type(kind._field_defaults.get(field, 0)) for field in kind._fields)
    return kind(*(c if of is str else of(int(c)) for c, of in zip(cells, types, strict=True)))
