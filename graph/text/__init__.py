"""Relay text, in and out."""

from relay_gym.graph.text.files import load, save
from relay_gym.graph.text.printer import to_relay
from relay_gym.graph.text.reader import parse
from relay_gym.graph.text.scanner import UnsupportedConstruct

__all__ = ["UnsupportedConstruct", "load", "parse", "save", "to_relay"]
