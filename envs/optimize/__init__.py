"""`relay_gym/Optimize-v0`: the agent decides how TVM compiles a graph."""

from relay_gym.envs.optimize.env import OptimizeEnv

__all__ = ["OptimizeEnv"]
