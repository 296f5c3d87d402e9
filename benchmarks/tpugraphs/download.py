"""Fetch and unpack upstream's archives. Nothing is written outside the chosen folder."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import os
import re
import shutil
import tarfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from relay_gym.benchmarks.dataset import SPLITS
from relay_gym.core.errors import FormatError, StorageError, UsageError, unknown
from relay_gym.core.ownership import claim_file
from relay_gym.core.storage import (
    PathLike,
    absolute,
    atomic_writer,
    read_text,
    storage_errors,
    write_file,
)

UPSTREAM = "https://storage.googleapis.com/download.tensorflow.org/data/tpu_graphs/v0/"
COLLECTIONS = (
    "layout-xla-default",
    "layout-xla-random",
    "layout-nlp-default",
    "layout-nlp-random",
    "tile-xla",
)

Progress = Callable[[int, int | None], None]

_BLOCK_BYTES = 1 << 18
_TIMEOUT_SECONDS = 60


def download(
    collection: str,
    split: str,
    folder: PathLike,
    url: str = UPSTREAM,
    progress: Progress = lambda done, total: None,
) -> list[Path]:
    """Put one split of a collection into `folder/npz/...`, and return its files.

    What has arrived stays in `folder/.downloads`, and the next call goes on from there. A split
    that is complete is not fetched again. `progress` gets the bytes so far, and of all if known.
    """
    if collection not in COLLECTIONS:
        raise unknown("collection", collection, COLLECTIONS)
    if split not in SPLITS:
        raise unknown("split", split, SPLITS)
    if not url.startswith(("http://", "https://")):
        raise UsageError(f"the address must start with http:// or https://, not {url!r}")
    root = absolute(folder)
    name = f"npz_{collection.replace('-', '_')}_{split}.tar"
    target = _inside(root, Path("npz", *collection.split("-"), split))
    partial, edition, done = (
        _inside(root, Path(".downloads", f"{name}.{end}")) for end in ("part", "edition", "done")
    )
    with storage_errors("write to", root):
        names = read_text(done).splitlines() if done.exists() else []
        if not (names and all((target / each).is_file() for each in names)):
            partial.parent.mkdir(parents=True, exist_ok=True)
            _fetch(f"{url.rstrip('/')}/{name}", partial, edition, progress)
            try:
                names = _unpack(partial, target, names)
            except (tarfile.TarError, EOFError) as error:
                partial.unlink()
                raise FormatError(
                    f"{name} is no usable archive, and was dropped: {error}"
                ) from None
            write_file(done, "\n".join(names))
            partial.unlink()
            edition.unlink(missing_ok=True)
    return [target / each for each in names]


def _inside(root: Path, relative: Path) -> Path:
    if not (root / relative).resolve().is_relative_to(root.resolve()):
        raise UsageError(
            f"a link leads {root / relative} out of {root}: download to where it leads"
        )
    return root / relative


def _fetch(url: str, partial: Path, edition: Path, progress: Progress) -> None:
    """Complete `partial`. `edition` holds the server's name for the version that it is part of."""
    have = partial.stat().st_size if partial.exists() else 0
    # One byte is asked for again, since a range that starts at the end is an error.
    headers = {"Range": f"bytes={have - 1}-"} if have else {}
    if have and edition.exists() and (known := edition.read_text()):
        headers["If-Range"] = known
    with _network_errors(url):
        try:
            request = urllib.request.Request(url, headers=headers)
            response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            if not have or error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            response = urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS)
    with response, partial.open("ab") as file:
        resumed = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        done = int(resumed[1]) if resumed else 0
        if done > have:
            raise StorageError(f"cannot fetch {url}: the server sent another part than was asked")
        total = None if response.length is None else done + response.length
        file.truncate(done)
        edition.write_text(response.headers["ETag"] or response.headers["Last-Modified"] or "")
        while True:
            progress(done, total)
            with _network_errors(url):
                block = response.read1(_BLOCK_BYTES)
                if not block and total not in (None, done):
                    raise ConnectionError(f"it broke off at byte {done} of {total}")
            if not block:
                return
            done += file.write(block)


@contextlib.contextmanager
def _network_errors(url: str) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        raise StorageError(f"cannot fetch {url}: {error}") from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise StorageError(f"cannot fetch {url}: {cause}. Run it again to resume") from None


def _unpack(archive: Path, target: Path, fetched_before: list[str]) -> list[str]:
    """Write the `.npz` files straight into `target`: no folder name in the archive is used."""
    with tarfile.open(archive, "r:") as tar:
        members = {}
        for member in tar:
            path = PurePosixPath(member.name)
            plain = member.isdir() or (member.isfile() and not member.issparse())
            if not plain or path.is_absolute() or ".." in path.parts:
                raise tarfile.TarError(f"{member.name!r} is a link or leads out of the folder")
            if member.isfile() and re.fullmatch(r"[^.\\:\n][^\\:\n]*\.npz", path.name):
                members[path.name] = member
        if not members:
            raise tarfile.TarError("it holds no .npz files")
        if tar.offset + tarfile.BLOCKSIZE > os.path.getsize(archive):
            raise tarfile.TarError("it is truncated")

        def opened(name: str) -> Any:
            return tar.extractfile(members[name])

        def is_the_same(path: Path) -> bool:
            with opened(path.name) as source, path.open("rb") as file:
                return len({hashlib.file_digest(f, "sha256").digest() for f in (source, file)}) == 1

        for name in sorted(members.keys() - fetched_before):
            claim_file(target / name, is_the_same)
        for name in members:
            with opened(name) as source, atomic_writer(target / name) as file:
                shutil.copyfileobj(source, file)
    return sorted(members)
