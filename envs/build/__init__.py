"""`GraphBuild-v0`: build a Relay graph, one small choice at a time."""

from relay_gym.envs.build.env import GraphBuildEnv

__all__ = ["GraphBuildEnv"]
