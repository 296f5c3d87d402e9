"""TVM's own importer of ONNX, made to emit operators that can be lifted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend.onnx import onnx_frontend

from relay_gym.compilers.backends.relax.worker.lifting.walk import lift
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.graph.ir import Graph

Expr = Any


def by_importer(graph: onnx.GraphProto, opset: int) -> Graph:
    """The graph of a model whose sizes are all known, be it right or wrong."""
    importer = onnx_frontend.ONNXGraphImporter({}, {}, sanitize=False)
    importer.bb = _OperatorsOnly(importer.bb)
    try:
        return lift(importer.from_onnx(graph, opset), folding=True)
    except tvm.error.OpNotImplemented:
        raise Unsupported("TVM's importer lacks this operator") from None


class _OperatorsOnly:
    """A block builder that emits a Relax operator where the importer asks for its TOPI kernel."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)

    def emit_te(self, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Expr:
        if kernel.__name__ in _OPERATORS:
            with contextlib.suppress(Exception):  # The kernel may take what the operator does not.
                return self._builder.emit(_OPERATORS[kernel.__name__](*args, **kwargs))
        return self._builder.emit_te(kernel, *args, **kwargs)


def _bound(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda x, y: function(x, relax.const(y, x.ty.dtype) if isinstance(y, float) else y)


def _pad(mode: str) -> Callable[..., Expr]:
    def pad(x: Expr, before: list[int], after: list[int], value: Any = 0) -> Expr:
        widths = np.transpose([before, after]).ravel().tolist()
        return op.nn.pad(x, widths, mode, float(value) if mode == "constant" else 0.0)

    return pad


def _resize1d(x: Expr, roi: Any, size: list[Any], layout: str, *options: Any) -> Expr:
    row = op.image.resize2d(
        op.expand_dims(x, 2), relax.ShapeExpr([1, *size]), None, "NCHW", *options
    )
    return op.squeeze(row, [2])


_OPERATORS: dict[str, Callable[..., Expr]] = {
    "circular_pad": _pad("circular"),
    "einsum": lambda equation, *operands: op.einsum(list(operands), equation),
    "flip": op.flip,
    "maximum": _bound(op.maximum),
    "minimum": _bound(op.minimum),
    "mirror_pad": _pad("reflect"),
    "pad": _pad("constant"),
    "replicate_pad": _pad("replicate"),
    "resize1d": _resize1d,
    "tile": op.tile,
}
