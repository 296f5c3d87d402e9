"""Policies, baselines, cost models, training and evaluation."""

from relay_gym.agents.loading import Agent, load_agent

__all__ = ["Agent", "load_agent"]
