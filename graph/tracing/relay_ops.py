"""Relay's operators for NumPy-style functions: `relay.nn.conv2d(x, weight, padding=1)`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from relay_gym.graph.operators import OPERATORS, get_operator
from relay_gym.graph.tracing import errors
from relay_gym.graph.tracing.nesting import leaves
from relay_gym.graph.tracing.numpy_backend import TracedArray, is_torch
from relay_gym.graph.tracing.terms import Term, apply, constant


class Operators:
    """Every registered operator under its Relay name, with its attributes as keywords.

    On plain arrays an operator gives the reference's result, so the function also runs untraced.
    One with several results gives a tuple.
    """

    def __init__(self, name: str = "") -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Operators:
        if name.startswith("_"):
            raise AttributeError(name)
        return Operators(f"{self.__name__}.{name}".lstrip("."))

    def __dir__(self) -> list[str]:
        prefix = f"{self.__name__}.".lstrip(".")
        return list({op[len(prefix) :].split(".")[0] for op in OPERATORS if op.startswith(prefix)})

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        op = get_operator(self.__name__).name
        operands = tuple(leaves(operands))
        if any(map(is_torch, operands)):
            raise errors.mixed(f"relay.{op} was given a torch.Tensor")
        for operand in operands:
            if hasattr(operand, "edges"):  # A vertex program's value.
                return operand.apply(self, *operands, **attrs)
        run = functools.partial(_evaluate, op, attrs)
        for operand in operands:
            if isinstance(operand, TracedArray):
                return operand._tracer.record(
                    op, run, operands, {}, lambda out, *terms: _apply(op, attrs, terms)
                )
        return run(*operands)


def _apply(op: str, attrs: dict[str, Any], operands: tuple[Any, ...]) -> list[Term]:
    """A Python number takes the dtype of the operator's main operand, or of the first tensor."""
    tensors = [x for x in operands[get_operator(op).main :] if hasattr(x, "dtype")]
    dtype = str(tensors[0].dtype) if tensors else "float32"
    terms = [
        x if isinstance(x, Term) else constant(x, None if hasattr(x, "dtype") else dtype)
        for x in operands
    ]
    return apply(op, *terms, **attrs)


def _evaluate(op: str, attrs: dict[str, Any], *operands: Any) -> Any:
    results = tuple(term.data for term in _apply(op, attrs, operands))
    return results if get_operator(op).returns_tuple else np.asarray(results[0])


relay = Operators()
