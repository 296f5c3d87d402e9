"""The operators. Each is declared once, with its attributes, type rule, choices and reference."""

from relay_gym.graph.operators import (  # noqa: F401  (importing a module registers its operators)
    convolution,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    reduction,
    resizing,
    shaping,
)
from relay_gym.graph.operators.attributes import Flag, Int, Ints, Real, Text
from relay_gym.graph.operators.registry import (
    OPERATORS,
    OPSETS,
    Operator,
    get_operator,
    get_opset,
    register_operator,
    require,
)

OPSETS["all"] = tuple(sorted(name for name, op in OPERATORS.items() if op.choices is not None))
BUILT_IN = frozenset(OPERATORS)

__all__ = [
    "OPERATORS",
    "OPSETS",
    "Flag",
    "Int",
    "Ints",
    "Operator",
    "Real",
    "Text",
    "get_operator",
    "get_opset",
    "register_operator",
    "require",
]
