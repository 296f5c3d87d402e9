"""What a campaign has reached of TVM's code, over time and part by part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from relay_gym.compilers.coverage import Share


class Part(NamedTuple):
    """The source files of one language in a folder such as `relax/transform`."""

    name: str
    share: Share
    files: Mapping[str, Share]
    """The least reached come first."""

    @property
    def never_reached(self) -> list[str]:
        return [name for name, share in self.files.items() if not share.reached]


class Reach(NamedTuple):
    """The coverage of one back end."""

    backend: str
    files: Mapping[str, Share]
    """For a `.cc` file its basic blocks, and for a `.py` file its lines."""
    curve: tuple[tuple[float, int], ...]
    """The seconds since the campaign began, and the blocks reached by then."""

    @property
    def blocks(self) -> Share:
        return _total(part.share for part in self.parts(".cc"))

    @property
    def lines(self) -> Share:
        return _total(part.share for part in self.parts(".py"))

    def parts(self, suffix: str) -> list[Part]:
        folders: dict[str, dict[str, Share]] = defaultdict(dict)
        for name, share in sorted(self.files.items(), key=lambda item: item[1].fraction):
            if (path := PurePosixPath(name)).suffix == suffix:
                folder = PurePosixPath(*path.parent.parts[:2])
                folders[str(folder)][str(path.relative_to(folder))] = share
        return [Part(name, _total(f.values()), f) for name, f in sorted(folders.items())]


def _total(shares: Iterable[Share]) -> Share:
    return Share(*map(sum, zip((0, 0), *shares, strict=True)))
