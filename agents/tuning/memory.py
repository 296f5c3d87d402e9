"""The best tiling that any search has found for a kernel on this CPU, kept in the cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path

from relay_gym.compilers.backends.plans import Machine
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.runtime.pool import cpu_name
from relay_gym.compilers.tuning.tiled.space import Job
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, cpu_of
from relay_gym.core.errors import Error
from relay_gym.core.storage import cache_dir, read_record, write_record

_FORMAT, _VERSION = "relay-gym best tiling", 1
_processor = functools.cache(cpu_name)


def recall(job: Job, machine: Machine) -> Tiling | None:
    """An entry that is damaged counts as none."""
    with contextlib.suppress(Error, KeyError, ValueError):
        fields = read_record(_path(job, machine), _FORMAT, _VERSION)

        def stored(values: tuple[object, ...], offered: list[object]) -> object:
            return offered[offered.index(fields[Tiling._fields[len(values)]])]

        return TILINGS.completed(job.profile, (), cpu_of(machine), stored)
    return None


def remember(job: Job, machine: Machine, tiling: Tiling) -> None:
    write_record(_path(job, machine), _FORMAT, _VERSION, tiling._asdict())


def _path(job: Job, machine: Machine) -> Path:
    name = hashlib.sha256(repr((job.key, machine, _processor())).encode()).hexdigest()[:24]
    return cache_dir() / "tilings-v1" / f"{name}.json"
