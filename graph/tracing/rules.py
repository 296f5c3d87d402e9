"""Calling a rule, and checking what it makes against the example."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relay_gym.graph.ir import TensorType
from relay_gym.graph.tracing.errors import Untranslatable
from relay_gym.graph.tracing.nesting import leaves
from relay_gym.graph.tracing.terms import Term, cast

Rule = Callable[..., Any]

_FIXED = {
    *("axis", "axis1", "axis2", "axes", "shape", "indices_or_sections", "keepdims"),
    *("k", "n", "ddof", "decimals", "ord"),
}
"""Arguments that become attributes. A rule might otherwise read them off the example's result."""

_signature = functools.lru_cache(maxsize=1024)(inspect.signature)


def translate(
    rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], types: Sequence[TensorType]
) -> list[Term]:
    """The rule's terms, in the types of the example's results. It may leave out the last ones."""
    try:
        arguments = _signature(rule).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise Untranslatable(f"not with these arguments ({error})") from None
    for name in _FIXED & arguments.keys():
        if any(isinstance(item, Term) and item.varies for item in leaves(arguments[name])):
            raise Untranslatable(f"its argument `{name}` depends on the inputs")
    made = rule(*args, **kwargs)
    terms = []
    for term, (shape, dtype) in zip(
        [made] if isinstance(made, Term) else made, types, strict=False
    ):
        if term.shape != shape:
            raise Untranslatable(f"its translation has the shape {term.shape}, not {shape}")
        terms.append(cast(term, dtype))
    return terms
