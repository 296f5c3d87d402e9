"""Tasks and their agents: baselines, training, scoring and collecting."""

from relay_gym.agents.loading import load_agent
from relay_gym.agents.tasks import Agent, Task, register_task

__all__ = ["Agent", "Task", "load_agent", "register_task"]
