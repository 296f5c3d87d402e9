"""Activations that Relax has as one operator, and Relay composes."""

from __future__ import annotations

import math

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope
from relay_gym.graph.ir import FLOATS, NUMBERS, Array, TensorType, Value
from relay_gym.graph.operators.attributes import Real
from relay_gym.graph.operators.elementwise import floats_only
from relay_gym.graph.operators.numerics import EXACT, Numerics
from relay_gym.graph.operators.registry import declare, require, same_type

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
GELU_CUBIC, GELU_SLOPE = 0.044715, math.sqrt(2 / math.pi)


def _gelu(x: Array) -> Array:
    from scipy.special import ndtr  # SciPy is slow to import, and few graphs need it.

    return np.asarray(x * ndtr(x))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(GELU_SLOPE * (x + GELU_CUBIC * x * x * x))) / 2)


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def _infer_softplus(x: Value, beta: float, threshold: float) -> TensorType:
    require(beta != 0, "beta cannot be 0")
    return same_type(x)


def _choose_softplus(scope: Scope, x: Value) -> Choices[Call]:
    return [x], {"beta": (yield Choice("alpha", (0.5, 1.0, 2.0)))}


# The operand is multiplied by a factor that is accurate relative to 1.
_GATED = Numerics(approximated=True, floor=lambda site, level: level * np.abs(site.operands[0]))
_SATURATING = Numerics(saturating=True, approximated=True)

declare("nn.gelu", _gelu, dtypes=FLOATS, numerics=_GATED)
declare("nn.gelu_tanh", _gelu_tanh, dtypes=FLOATS, numerics=_GATED)
declare("nn.silu", lambda x: x / (1 + np.exp(-x)), dtypes=FLOATS, numerics=_GATED)
declare(
    "nn.selu",
    lambda x: SELU_SCALE * np.where(x > 0, x, SELU_ALPHA * np.expm1(x)),
    dtypes=FLOATS,
    numerics=_SATURATING,
)
declare(
    "nn.softplus",
    _softplus,
    attrs={"beta": Real(1.0), "threshold": Real(20.0)},
    infer=_infer_softplus,
    choices=_choose_softplus,
    dtypes=FLOATS,
    numerics=_SATURATING,
)
declare(
    "nn.relu6",
    lambda x: np.clip(x, 0, 6),
    dtypes=NUMBERS,
    generated_for=floats_only,
    numerics=EXACT,
)
