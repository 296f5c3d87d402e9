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
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, Cpu
from relay_gym.core.csv_text import csv_header, csv_rows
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


def add_to_table(path: PathLike, races: Iterable[Race]) -> None:
    """Write rows below those that the file has, in its own order of columns. All else stays."""
    text = _text(path).rstrip("\n") if Path(path).exists() else ",".join(_COLUMNS)
    _, delimiter, names = csv_header(text, _MARK)
    first = 1 + max((int(row["race"]) for row in csv_rows(text, _MARK)), default=-1)
    writer = csv.writer(added := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    for number, (benchmark, processor, cpu, profile, times) in enumerate(races, first):
        for tiling, seconds in times.items():
            parts = (x if isinstance(x, str) else int(x) for x in (*cpu, *profile, *tiling))
            cells = VERSION, number, benchmark, processor, *parts, f"{seconds:.4g}"
            writer.writerow(map(dict(zip(_COLUMNS, cells, strict=True)).get, names))
    content = f"{text}\n{added.getvalue()}".encode()
    write_file(path, gzip.compress(content, mtime=0) if Path(path).suffix == ".gz" else content)


def load_table(path: PathLike) -> list[Race]:
    """The rows may be in any order."""
    races: dict[int, Race] = {}
    place = ""
    try:
        text = _text(path)
        if missing := [name for name in (_MARK, *_COLUMNS) if name not in text.lower()]:
            raise KeyError(missing[0])
        for number, row in enumerate(csv_rows(text, _MARK), 1):
            place, new = f", in row {number}", _race(row)
            if (race := races.setdefault(int(row["race"]), new))[:-1] != new[:-1]:
                raise ValueError(f"benchmark run {row['race']} has two kernels or CPUs")
            race.times.update(new.times)
    except KeyError as error:
        raise FormatError(f"{path} is not a table of tilings: {error} is missing{place}") from None
    except (ValueError, EOFError, csv.Error, zlib.error) as error:
        raise FormatError(f"{path} is not a table of tilings: {error}{place}") from None
    return list(races.values())


def _text(path: PathLike) -> str:
    if Path(path).suffix != ".gz":
        return read_text(path)
    with storage_errors("read", path):
        return gzip.decompress(Path(path).read_bytes()).decode()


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
    if not TILINGS.allows(profile, tiling, cpu):
        raise ValueError(f"the kernel has no {tiling}")
    return Race(row["benchmark"], row["processor"], cpu, profile, {tiling: seconds})


@functools.lru_cache(maxsize=256)
def _part(kind: Any, cells: tuple[str, ...]) -> Any:
    types = (type(kind._field_defaults.get(field, 0)) for field in kind._fields)
    return kind(*(c if of is str else of(int(c)) for c, of in zip(cells, types, strict=True)))
