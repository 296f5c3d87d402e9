"""The operators. Each is declared once, with its attributes, type rule, choices and traits."""

from relay_gym.graph.operators import (  # noqa: F401  (importing a module registers its operators)
    accumulation,
    activations,
    attention,
    blocking,
    contraction,
    convolution,
    creation,
    elementwise,
    functions,
    gathering,
    indexing,
    integers,
    likeness,
    linear,
    magnitudes,
    normalization,
    ordering,
    pooling,
    quantization,
    reduction,
    resizing,
    shaping,
    tiling,
)
from relay_gym.graph.operators.attributes import Flag, Int, Ints, Real, Text
from relay_gym.graph.operators.numerics import Numerics, pole, steps
from relay_gym.graph.operators.registry import (
    OPERATORS,
    Operator,
    get_operator,
    get_opset,
    register_operator,
    require,
    support,
)
from relay_gym.graph.operators.sets import OPSETS

__all__ = [
    "OPERATORS",
    "OPSETS",
    "Flag",
    "Int",
    "Ints",
    "Numerics",
    "Operator",
    "Real",
    "Text",
    "get_operator",
    "get_opset",
    "pole",
    "register_operator",
    "require",
    "steps",
    "support",
]
