"""Layout: rank or search a graph's configurations, paid from recorded run times."""

from relay_gym.envs.layout.env import LayoutEnv

__all__ = ["LayoutEnv"]
