"""The search of Optimize, which serves tiled kernels too."""

from relay_gym.agents.tuning import tune

__all__ = ["tune"]
