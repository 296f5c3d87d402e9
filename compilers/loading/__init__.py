"""Graphs from files of every kind, and back from TVM's passes."""

from relay_gym.compilers.loading.files import load, program_files, source_of
from relay_gym.compilers.loading.lifting import after_passes
from relay_gym.compilers.loading.sources import Loaded, Source
from relay_gym.compilers.loading.verdicts import check, check_refused

__all__ = [
    "Loaded",
    "Source",
    "after_passes",
    "check",
    "check_refused",
    "load",
    "program_files",
    "source_of",
]
