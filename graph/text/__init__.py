"""Relay text, in and out."""

from relay_gym.graph.text.printer import to_relay

__all__ = ["to_relay"]
