"""The agents of Optimize, the model of tilings, and the search that uses them."""

from relay_gym.agents.tuning.search import tune

__all__ = ["tune"]
