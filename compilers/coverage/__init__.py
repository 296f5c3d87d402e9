"""Which basic blocks of TVM's libraries, and which lines of its Python passes, a job reaches."""

from relay_gym.compilers.coverage.recording import Coverage, blocks_reached, coverage_if_possible
from relay_gym.compilers.coverage.sites import CoverageUnavailable, Share, Sites, by_file, sites_of

__all__ = [
    "Coverage",
    "CoverageUnavailable",
    "Share",
    "Sites",
    "blocks_reached",
    "by_file",
    "coverage_if_possible",
    "sites_of",
]
