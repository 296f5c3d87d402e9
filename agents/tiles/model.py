"""The table of timed tilings that the shipped model was fitted to."""

from relay_gym.agents.tuning.model import TABLE

__all__ = ["TABLE"]
