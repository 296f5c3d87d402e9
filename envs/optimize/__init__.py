"""`relay_gym/Optimize-v0` and `-v1`: the agent decides how TVM compiles a graph."""

from relay_gym.envs.optimize.env import OptimizeEnv
from relay_gym.envs.optimize.tiled import TiledOptimizeEnv

__all__ = ["OptimizeEnv", "TiledOptimizeEnv"]
