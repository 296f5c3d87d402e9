"""GraphBuild: build a Relay graph, one small choice at a time."""

from relay_gym.envs.build.env import GraphBuildEnv
from relay_gym.envs.build.goal_env import GoalBuildEnv
from relay_gym.envs.build.rewards import register_reward

__all__ = ["GoalBuildEnv", "GraphBuildEnv", "register_reward"]
