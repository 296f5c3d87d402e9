"""The kernel calls of a legalised Relax module, and the layouts of the tensors between them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.backends.plans import CHANNELS_LAST, Layout, Schedule
from relay_gym.compilers.backends.relax.worker.loops import apply_schedule

_CALL, _CALL_IN_PLACE = "relax.call_tir", "relax.call_tir_inplace"


class Call(NamedTuple):
    """One call of a kernel. `layouts` and `weights` have an entry for each of its arguments."""

    expression: Any
    function: Any
    layouts: tuple[Layout | None, ...]
    weights: tuple[bool, ...]

    @property
    def key(self) -> str:
        identity = (tvm_ffi.structural_hash(self.function), self.layouts, self.weights)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def legalized(module: tvm.IRModule) -> tvm.IRModule:
    """The first steps of TVM's default pipeline, after which all work is in kernels."""
    steps = [
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        relax.transform.LegalizeOps(),
        relax.transform.RewriteDataflowReshape(),
    ]
    return tvm.transform.Sequential(steps)(module.clone())


def find_calls(module: tvm.IRModule, channels: int) -> list[Call]:
    """The calls of `main`, with `channels` as in `Plan`."""
    body = module["main"].body
    bindings = [binding for block in body.blocks for binding in block.bindings]
    seen_outside = set(relax.analysis.free_vars(body.body))
    for binding in bindings:
        if _operator(binding.value) != _CALL:
            seen_outside.update(relax.analysis.free_vars(binding.value))
    layouts: dict[Any, Layout | None] = {}
    calls = []
    for binding in bindings:
        if (operator := _operator(binding.value)) not in (_CALL, _CALL_IN_PLACE):
            continue
        if operator == _CALL and binding.var not in seen_outside:
            layouts[binding.var] = _blocked(binding.var.ty, channels)
        function, operands = module[binding.value.args[0]], list(binding.value.args[1].fields)
        results = [binding.var] * (len(function.params) - len(operands))
        arguments = operands + results
        weights = tuple(isinstance(argument, tvm.ir.GenericConst) for argument in arguments)
        calls.append(Call(binding.value, function, tuple(map(layouts.get, arguments)), weights))
    return calls


def scheduled(
    module: tvm.IRModule, channels: int, schedules: Mapping[str, Schedule]
) -> tvm.IRModule:
    """The module with its kernels scheduled, and its tensors and weights in their layouts."""
    rewriter = _Rewriter(find_calls(module, channels), schedules)
    rewriter.builder_.add_func(rewriter.visit_expr(module["main"]), "main")
    return rewriter.builder_.get()


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, calls: list[Call], schedules: Mapping[str, Schedule]) -> None:
        super().__init__()
        self.calls = {call.expression: call for call in calls}
        self.schedules = schedules
        self.kernels: dict[str, tuple[Any, tuple[Layout | None, ...]]] = {}

    def visit_call_(self, expression: Any) -> Any:
        if (call := self.calls.get(expression)) is None:
            return self.visit_expr_post_order(expression)
        if (key := call.key) not in self.kernels:
            schedule = self.schedules.get(key)
            function, layouts = apply_schedule(call.function, call.layouts, call.weights, schedule)
            self.kernels[key] = (
                self.builder_.add_func(function, expression.args[0].name_hint),
                layouts,
            )
        name, layouts = self.kernels[key]
        operands = [
            relax.const(layout.pack(operand.value.numpy()))
            if is_weight and layout
            else self.visit_expr(operand)
            for operand, layout, is_weight in zip(
                expression.args[1].fields, layouts, call.weights, strict=False
            )
        ]
        types = list(expression.ty_args)
        if len(layouts) > len(operands) and (layout := layouts[-1]):
            types = [
                relax.TensorType(
                    layout.shape([int(n) for n in types[0].shape.values]), types[0].dtype
                )
            ]
        return relax.Call(expression.op, [name, relax.Tuple(operands)], expression.attrs, types)


def _operator(expression: Any) -> str:
    is_operator = isinstance(expression, relax.Call) and isinstance(expression.op, tvm.ir.Op)
    return str(expression.op.name) if is_operator else ""


def _blocked(tensor_type: Any, channels: int) -> Layout | None:
    """The layout of an image between two kernels, if its channels come in whole blocks."""
    if not channels or not isinstance(tensor_type, relax.TensorType) or tensor_type.ndim < 3:
        return None
    _, count, *image = (int(extent) for extent in tensor_type.shape.values)
    block = count if channels == CHANNELS_LAST else channels
    return Layout(1, block, 1) if block > 1 and count % block == 0 and max(image) > 1 else None
