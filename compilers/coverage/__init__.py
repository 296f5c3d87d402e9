"""Which basic blocks of TVM's libraries, and which lines of its Python passes, a job reaches."""

from relay_gym.compilers.coverage.recording import Coverage, blocks_reached
from relay_gym.compilers.coverage.sites import CoverageUnavailable, Sites, sites_of

__all__ = ["Coverage", "CoverageUnavailable", "Sites", "blocks_reached", "sites_of"]
