"""GraphBuild: build a Relay graph, one small choice at a time."""

from relay_gym.envs.build.env import BuildEnv, GoalBuildEnv, GraphBuildEnv
from relay_gym.envs.build.rewards import register_reward

__all__ = ["BuildEnv", "GoalBuildEnv", "GraphBuildEnv", "register_reward"]
