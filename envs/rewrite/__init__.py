"""Rewrite-v0: turn a graph into a cheaper one that computes the same."""

from relay_gym.envs.rewrite.env import RewriteEnv

__all__ = ["RewriteEnv"]
