"""One protocol for all agents: the same held-out episodes, and a table of what each achieved."""

from relay_gym.agents.scoring.board import score
from relay_gym.agents.scoring.summary import Score, table

__all__ = ["Score", "score", "table"]
