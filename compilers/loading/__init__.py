"""Graphs from files of every kind, and back from TVM's passes."""

from relay_gym.compilers.loading.files import Loaded, load, program_files, read
from relay_gym.compilers.loading.lifting import after_passes
from relay_gym.compilers.loading.verdicts import failed_import, wrong_import

__all__ = [
    "Loaded",
    "after_passes",
    "failed_import",
    "load",
    "program_files",
    "read",
    "wrong_import",
]
