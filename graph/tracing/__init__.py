"""Trace NumPy-style functions and PyTorch modules into graphs. Only the latter load PyTorch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from relay_gym.core.errors import Notice, UsageError
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.tracing import checking, errors
from relay_gym.graph.tracing.errors import TraceError
from relay_gym.graph.tracing.nesting import leaves, map_arguments, mapped
from relay_gym.graph.tracing.numpy_backend import NumpyTracer, is_torch
from relay_gym.graph.tracing.relay_ops import relay
from relay_gym.graph.tracing.terms import Term, constant, to_graph
from relay_gym.graph.tracing.vertex import EdgeList, VertexValue

if TYPE_CHECKING:
    from relay_gym.graph.tracing.torch_backend import TorchTracer

__all__ = ["EdgeList", "TraceError", "VertexValue", "relay", "trace", "trace_unchecked"]

_Number = int | float | np.number | np.bool_


def trace(program: Callable[..., Any], /, *examples: Any, **named_examples: Any) -> Graph:
    """The graph of a function or a PyTorch module, from a run on the examples.

    Each array or tensor among the examples becomes an input with its argument's name, shape and
    dtype. Any other argument is fixed. Weights become parameters that keep their values, and the
    tensors in the result become the outputs, in order. The examples are left as they were.

    The program then runs again, untraced. Raises `TraceError` at the line that no graph can stand
    for, or if the graph does not give the result of that run.
    """
    rewind = checking.rewinder((program, examples, named_examples))
    tracer, graph = _record(program, examples, named_examples)

    def run() -> list[Array]:
        rewind()
        originals = leaves((examples, named_examples))
        copies = {id(example): tracer.copy(example) for example in originals}
        args, kwargs = mapped(lambda x: copies.get(id(x), x), (examples, named_examples))
        with tracer.untraced():
            results = map(tracer.array, _items(program(*args, **kwargs)))
            return [np.array(item) for item in results if isinstance(item, np.ndarray | _Number)]

    checking.check(graph, tracer.inputs.examples, run)
    return graph


def trace_unchecked(program: Callable[..., Any], /, *examples: Any, **named_examples: Any) -> Graph:
    """As `trace`, but the program runs just once, and the graph is not compared with it."""
    return _record(program, examples, named_examples)[1]


def _record(
    program: Callable[..., Any], examples: tuple[Any, ...], named_examples: dict[str, Any]
) -> tuple[NumpyTracer | TorchTracer, Graph]:
    if not callable(program):
        raise UsageError(f"trace takes a function or a module, not {type(program).__name__}")
    tracer = _tracer_for(program, list(leaves((examples, named_examples))))
    signed = getattr(program, "forward", program) if is_torch(program, "nn.Module") else program
    args, kwargs = map_arguments(tracer.input, signed, examples, named_examples)
    with tracer.recording():
        result = program(*args, **kwargs)
    outputs = list(_outputs(tracer, result))
    if not outputs:
        raise TraceError("the program returns no tensor")
    return tracer, to_graph(tracer.inputs.terms, outputs)


def _tracer_for(program: Callable[..., Any], examples: list[Any]) -> NumpyTracer | TorchTracer:
    arrays = any(isinstance(example, np.ndarray) for example in examples)
    if any(map(is_torch, examples)):
        if arrays:
            raise errors.mixed("the examples hold both arrays and tensors")
        from relay_gym.graph.tracing.torch_backend import TorchTracer

        return TorchTracer(program)
    if not arrays and not any(isinstance(example, np.generic) for example in examples):
        raise UsageError("trace needs at least one example that is a NumPy array or a torch.Tensor")
    if is_torch(program, "nn.Module"):
        raise errors.mixed("a PyTorch module needs tensors as its examples, not NumPy arrays")
    return NumpyTracer(program)


def _items(result: Any) -> list[Any]:
    return [item.array if isinstance(item, VertexValue) else item for item in leaves(result)]


def _outputs(tracer: NumpyTracer | TorchTracer, result: Any) -> Iterator[Term]:
    for item in _items(result):
        with errors.translating("that made an output"):
            term = tracer.term(item)
        if isinstance(term, Term):
            yield term
        elif isinstance(term, _Number):
            yield constant(term)
        elif item is not None:
            message = (
                f"the result's {type(item).__name__} is no tensor, and is left out of the graph"
            )
            warnings.warn(message, Notice, stacklevel=4)
