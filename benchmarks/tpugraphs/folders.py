"""Find TpuGraphs files in the folder tree of upstream or Kaggle, and offer them as datasets."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from relay_gym.benchmarks.dataset import SPLITS, Dataset, NamedDataset
from relay_gym.benchmarks.tpugraphs.cache import read
from relay_gym.benchmarks.tpugraphs.measurements import Measurements
from relay_gym.core.errors import UsageError, unknown
from relay_gym.core.storage import PathLike, absolute

SHIPPED = "layout-cpu-shipped"
"""The collection that comes with relay-gym: CPU measurements, not TPU ones."""
SHIPPED_FAMILIES = "layout-cpu-families"
"""A larger one, whose splits hold different families of network."""

_SHIPPED_ROOT = Path(__file__).parent / "data"
_PLACE = re.compile(rf".*/(layout/\w+/\w+|tile/\w+)/({'|'.join(SPLITS)})/[^/]+", re.DOTALL)


class GraphFile(NamedTuple):
    """A file and its place in the tree. A file outside the tree has no collection or split."""

    path: Path
    collection: str = ""
    """Such as "layout-xla-default" or "tile-xla"."""
    split: str = ""

    @classmethod
    def at(cls, path: Path) -> GraphFile:
        """The absolute path decides the place; failing that, the one that its links lead to."""
        place = _PLACE.fullmatch(path.as_posix()) or _PLACE.fullmatch(path.resolve().as_posix())
        return cls(path, place[1].replace("/", "-"), place[2]) if place else cls(path)

    @property
    def name(self) -> str:
        return self.path.stem

    def load(self) -> Measurements:
        return read(self.path)


def data_root() -> Path:
    """Where `tpugraphs://` URIs look: `RELAY_GYM_TPUGRAPHS`, or upstream's ~/data/tpugraphs."""
    return absolute(os.environ.get("RELAY_GYM_TPUGRAPHS") or "~/data/tpugraphs")


def find_files(
    where: PathLike, collection: str | None = None, split: str | None = None
) -> list[GraphFile]:
    """The files at `where`, in order of path, without opening them. None at all is an error.

    `where` is a file, any level of the tree, or a `tpugraphs://` URI of a collection, a split or
    a graph. `collection` and `split` keep a part.
    """
    if isinstance(where, str) and where.startswith("tpugraphs://"):
        files = _files_of_uri(where)
    elif not os.path.exists(root := absolute(where)):
        raise UsageError(f"there is no file or folder {root}")
    else:
        files = _scan(root).files if root.is_dir() else [GraphFile.at(root)]
    if not files:
        raise UsageError(f"{where} holds no .npz files")
    for field, wanted in {"collection": collection, "split": split}.items():
        if wanted is not None:
            present = sorted({getattr(file, field) for file in files} - {""})
            if wanted not in present:
                raise unknown(f"{field} in {where}:", wanted, present or ["none"])
            files = [file for file in files if getattr(file, field) == wanted]
    return files


def datasets() -> list[Dataset]:
    """A `tpugraphs://` dataset for each collection that is shipped or lies under `data_root`."""
    return [dataset for root in (_SHIPPED_ROOT, data_root()) for dataset in _scan(root).datasets]


def folder_dataset(where: PathLike) -> Dataset:
    """The files at any level of the tree as one dataset of `file://` benchmarks."""
    files = find_files(where)
    root = absolute(where)
    prefix = (root if root.is_dir() else root.parent).as_uri().removesuffix("/") + "/"
    return _dataset(prefix, {file.path.as_uri().removeprefix(prefix): file for file in files})


class _Scan(NamedTuple):
    files: list[GraphFile]
    datasets: list[Dataset]
    changed: dict[Path, int]  # When each folder last changed.


_scans: dict[Path, _Scan] = {}


def _scan(root: Path) -> _Scan:
    """What lies under `root`. It is listed again only if a folder has changed."""
    scan = _scans.get(root)
    if scan is None or any(_changed(folder) != then for folder, then in scan.changed.items()):
        changed = {root: _changed(root)}
        files = [GraphFile.at(path) for path in sorted(_walk(root, changed))]
        collections: dict[str, dict[str, GraphFile]] = {}
        for file in files:
            if file.collection:
                members = collections.setdefault(f"tpugraphs://{file.collection}", {})
                members.setdefault(f"{file.split}/{file.name}", file)
        found = [_dataset(uri, members) for uri, members in collections.items()]
        scan = _scans[root] = _Scan(files, found, changed)
    return scan


def _walk(root: Path, changed: dict[Path, int]) -> Iterator[Path]:
    """The visible `.npz` files. Links are followed, but no folder is entered twice."""
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        changed[Path(folder)] = _changed(Path(folder))
        subfolders[:] = sorted(name for name in subfolders if name[0] != ".")
        yield from (Path(folder, n) for n in names if n[0] != "." and n.lower().endswith(".npz"))


def _changed(folder: Path) -> int:
    return folder.stat().st_mtime_ns if os.path.isdir(folder) else 0


def _dataset(uri: str, files: dict[str, GraphFile]) -> Dataset:
    splits = {split: [n for n, file in files.items() if file.split == split] for split in SPLITS}
    on_cpu = all("-cpu-" in file.collection for file in files.values())
    return NamedDataset(
        uri,
        {name: functools.partial(read, file.path) for name, file in files.items()},
        "Layouts timed on a CPU, not a TPU" if on_cpu else "TpuGraphs measurements",
        splits if any(splits.values()) else None,
    )


def _files_of_uri(uri: str) -> list[GraphFile]:
    collection, _, rest = uri.strip().removeprefix("tpugraphs://").strip("/").partition("/")
    files = _scan(data_root()).files + _scan(_SHIPPED_ROOT).files
    named = {f"{f.split}/{f.name}": f for f in files[::-1] if f.collection == collection}
    if not named:
        raise unknown("collection", collection, sorted({f.collection for f in files} - {""}))
    found = [file for name, file in named.items() if rest in ("", file.split, name)]
    if not found:
        raise unknown(f"part of {collection}:", rest, sorted({f.split for f in named.values()}))
    return found[::-1]
