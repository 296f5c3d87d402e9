"""Vertex programs: graph neural networks, written from the view of one vertex and its edges.

They are ordinary array code underneath, so they also run untraced, on arrays or on tensors.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from relay_gym.core.errors import UsageError, whole_number
from relay_gym.graph.tracing.errors import TraceError
from relay_gym.graph.tracing.formulas import identity
from relay_gym.graph.tracing.nesting import leaves, mapped
from relay_gym.graph.tracing.numpy_backend import is_torch

Kind = Literal["source", "destination", "edge", "parameter"]

_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "amax": np.maximum, "amin": np.minimum}
_PRODUCTS = ("matmul", "einsum", "bmm", "getitem")


class EdgeList:
    """A fixed directed graph: edge `i` runs from `sources[i]` to `destinations[i]`.

    Edges may repeat and may be loops. Each aggregate is a value of kind destination, and is 0 at a
    vertex without incoming edges.
    """

    def __init__(self, sources: ArrayLike, destinations: ArrayLike, vertices: int) -> None:
        self.vertices = whole_number("vertices", vertices, 1)
        self.sources = self._ends("sources", sources)
        self.destinations = self._ends("destinations", destinations)
        if len(self.sources) != len(self.destinations):
            raise UsageError("sources and destinations must have one entry for each edge")
        self.in_degrees = np.bincount(self.destinations, minlength=self.vertices)

    def source(self, features: Any) -> VertexValue:
        """A row for each vertex, as seen at the start of an edge."""
        return self._declare("source", features)

    def destination(self, features: Any) -> VertexValue:
        """A row for each vertex, as seen at the end of an edge."""
        return self._declare("destination", features)

    def edge(self, features: Any) -> VertexValue:
        """A row for each edge. A source or destination value is gathered."""
        if isinstance(features, VertexValue) and features.kind != "parameter":
            features = self._on_edges(features)
        return self._declare("edge", features)

    def parameter(self, weight: Any) -> VertexValue:
        """What all vertices and edges share. A plain array or number counts as one already."""
        return VertexValue(self, "parameter", weight)

    def sum(self, value: VertexValue) -> VertexValue:
        """The sum over each vertex's incoming edges."""
        return self._aggregate("sum", value)

    def mean(self, value: VertexValue) -> VertexValue:
        """The mean over each vertex's incoming edges."""
        total = self.sum(value).array
        counts = np.maximum(self.in_degrees, 1).reshape(-1, *[1] * (total.ndim - 1))
        counts = total.new_tensor(counts) if is_torch(total) else _constant(total, counts)
        return self.destination(total / counts)

    def max(self, value: VertexValue) -> VertexValue:
        """The maximum over each vertex's incoming edges."""
        return self._aggregate("amax", value)

    def min(self, value: VertexValue) -> VertexValue:
        """The minimum over each vertex's incoming edges."""
        return self._aggregate("amin", value)

    def softmax(self, scores: VertexValue) -> VertexValue:
        """Edge weights that sum to 1 over each vertex's incoming edges."""
        shifted = self.edge(scores) - self.max(scores)
        weights = shifted.exp() if is_torch(shifted.array) else np.exp(shifted)
        return self.edge(weights / self.sum(weights))

    def _ends(self, what: str, given: ArrayLike) -> Any:
        ends = np.asarray(given)
        if ends.ndim != 1 or (ends.size and ends.dtype.kind not in "iu"):
            raise UsageError(f"{what} must be a list of whole numbers")
        if ends.size and not 0 <= ends.min() <= ends.max() < self.vertices:
            raise UsageError(f"{what} must lie from 0 to {self.vertices - 1}")
        return ends.astype(np.int64)

    def _declare(self, kind: Kind, features: Any) -> VertexValue:
        if isinstance(features, VertexValue):
            if features.kind == "edge":
                raise TraceError(f"an edge value cannot be a {kind} value: aggregate it first")
            features = features.array
        each, rows = ("edge", len(self.sources)) if kind == "edge" else ("vertex", self.vertices)
        shape = tuple(getattr(features, "shape", ()))
        if shape[:1] != (rows,):
            raise TraceError(
                f"a value of kind {kind} needs a first axis of {rows}, one row for each {each}, "
                f"and this has the shape {shape}"
            )
        return VertexValue(self, kind, features)

    def _on_edges(self, value: VertexValue) -> Any:
        if value.edges is not self:
            raise TraceError("the values belong to different edge lists")
        if value.kind in ("edge", "parameter"):
            return value.array
        ends = self.sources if value.kind == "source" else self.destinations
        return value.array[_indices(value.array, ends)]

    def _aggregate(self, how: str, value: VertexValue) -> VertexValue:
        if not isinstance(value, VertexValue) or value.kind == "parameter":
            raise TraceError("only a source, destination or edge value can be aggregated")
        messages = self._on_edges(value)
        shape, column = (self.vertices, *messages.shape[1:]), (-1, *[1] * (messages.ndim - 1))
        if is_torch(messages):
            index = _indices(messages, self.destinations).view(column).expand(messages.shape)
            start = messages.new_zeros(shape)
            total = start.scatter_reduce(0, index, messages, how, include_self=how == "sum")
            return self.destination(total)
        start = np.where(self.in_degrees > 0, identity(how, messages.dtype.name), 0)
        total = _constant(messages, np.broadcast_to(start.reshape(column), shape))
        _REDUCERS[how].at(total, self.destinations.copy(), messages)
        return self.destination(total)


def _constant(like: Any, values: Any) -> Any:
    """An array of the sort and dtype of `like`. In a trace it is no parameter."""
    return np.full_like(like, values, shape=values.shape)


def _indices(like: Any, ends: Any) -> Any:
    return like.new_empty(0).long().new_tensor(ends) if is_torch(like) else ends.copy()


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return (
        lambda self, other: self.apply(function, self, other),
        lambda self, other: self.apply(function, other, self),
    )


class VertexValue:
    """An array of some `kind`. Operators, methods and NumPy's or PyTorch's functions apply to it.

    A result has the one kind that its operands have besides parameter, or else the kind edge.
    `array` has a row for each vertex or each edge.
    """

    def __init__(self, edges: EdgeList, kind: Kind, array: Any) -> None:
        self.edges, self.kind, self.array = edges, kind, array

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that treats each row alone on the arrays of the arguments."""
        values = [item for item in leaves((args, kwargs)) if isinstance(item, VertexValue)]
        if any(value.edges is not self.edges for value in values):
            raise TraceError("the values belong to different edge lists")
        rowwise = [value for value in values if value.kind != "parameter"]
        kinds: set[Kind] = {value.kind for value in rowwise} or {"parameter"}
        kind = kinds.pop() if len(kinds) == 1 else "edge"
        broadcasts = not any(name in getattr(function, "__name__", "") for name in _PRODUCTS)
        rank = max((value.array.ndim for value in rowwise if broadcasts), default=0)

        def unwrap(item: Any) -> Any:
            if not isinstance(item, VertexValue):
                return item
            array = self.edges._on_edges(item) if kind == "edge" else item.array
            if item.kind != "parameter" and array.ndim < rank:  # Rows meet rows.
                array = array[:, *[None] * (rank - array.ndim)]
            return array

        def wrap(item: Any) -> Any:
            if not hasattr(item, "shape"):
                return item
            edges = self.edges
            return edges.parameter(item) if kind == "parameter" else edges._declare(kind, item)

        return mapped(wrap, function(*mapped(unwrap, args), **mapped(unwrap, kwargs)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.apply(function, *args, **kwargs)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        return self.apply(function, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any, kwargs: Any = None) -> Any:
        first = next(item for item in leaves((args, kwargs)) if isinstance(item, cls))
        return first.apply(function, *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(attribute := getattr(self.array, name)):
            return attribute

        def method(array: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(array, name)(*args, **kwargs)

        method.__name__ = name
        return functools.partial(self.apply, method, self)

    def __neg__(self) -> Any:
        return self.apply(operator.neg, self)

    def __abs__(self) -> Any:
        return self.apply(abs, self)

    def __invert__(self) -> Any:
        return self.apply(operator.invert, self)

    def __bool__(self) -> bool:
        return bool(self.array)

    def __repr__(self) -> str:
        return f"<{self.kind} value of shape {tuple(np.shape(self.array))}>"

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __pow__, __rpow__ = _binary(operator.pow)
    __matmul__, __rmatmul__ = _binary(operator.matmul)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __lt__, __gt__ = _binary(operator.lt)
    __le__, __ge__ = _binary(operator.le)
    __eq__, __ne__ = _binary(operator.eq)[0], _binary(operator.ne)[0]
    __getitem__ = _binary(operator.getitem)[0]
