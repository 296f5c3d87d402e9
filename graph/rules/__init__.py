"""Equivalences between graphs, as one table, and the cost that rewriting lowers."""

from relay_gym.graph.rules.converting import cost
from relay_gym.graph.rules.patterns import operator, tensor
from relay_gym.graph.rules.table import RULES, register_rule
from relay_gym.graph.rules.terms import op

__all__ = ["RULES", "cost", "op", "operator", "register_rule", "tensor"]
