"""A weighted mix of rewards, as the environments take it."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

from relay_gym.core.errors import UsageError

MAX_WEIGHT = 1e6
"""Learners square returns in float32."""


def weighted_terms(mix: Any, names: Iterable[str]) -> dict[Any, float]:
    """The weights in one term, a mapping, pairs, or text such as "passes,diversity=0.1".

    The terms themselves are not checked. `names` are only listed in the error.
    """
    given = [(mix, 1.0)] if callable(mix) else mix
    try:
        if isinstance(mix, str):
            parts = (part.partition("=") for part in mix.split(","))
            given = [(name.strip(), float(weight or 1)) for name, _, weight in parts]
        terms = dict(given)
    except (TypeError, ValueError):
        terms = {}
    if not terms or not all(
        isinstance(weight, numbers.Real) and abs(float(weight)) <= MAX_WEIGHT
        for weight in terms.values()
    ):
        raise UsageError(
            f"a reward is a name, or a mix such as 'a,b=0.1' whose weights are finite numbers"
            f" of at most {MAX_WEIGHT:g} either way, not {mix!r}. Valid names: {', '.join(names)}"
        )
    return {term: float(weight) for term, weight in terms.items()}
