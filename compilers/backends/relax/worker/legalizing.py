"""`LegalizeOps` with a memory, for questions about graphs that share most of their operations."""

from __future__ import annotations

import functools
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.runtime.worker.protocol import stage

_MOST_KERNELS = 4096
_kernels: dict[int, tuple[str, Any, list[int], list[Any]]] = {}
"""For a call: its kernel's name, the kernel, which operands it takes, and its results' types."""


def legalized(module: tvm.IRModule) -> tvm.IRModule:
    """What `LegalizeOps` makes of it. Writing a kernel costs more than any pass on the graph."""
    stage("pass:LegalizeOps")
    values = (binding.value for block in module["main"].body.blocks for binding in block.bindings)
    callees = {value.op for value in values if isinstance(value, relax.Call)}
    rules = {
        callee.name: functools.partial(_kernel_call, callee.get_attr("FLegalize"))
        for callee in callees
        if isinstance(callee, tvm.ir.Op) and callee.has_attr("FLegalize")
        if callee.get_attr("FLegalize") is not None
    }
    return relax.transform.LegalizeOps(rules)(module.clone())


def _kernel_call(rule: Any, builder: relax.BlockBuilder, call: relax.Call) -> Any:
    operands = operands_of(call)
    key = tvm_ffi.structural_hash([call, *(operand.ty for operand in operands)], map_free_vars=True)
    if key in _kernels:
        name, kernel, places, types = _kernels[key]
        return relax.call_tir(builder.add_func(kernel, name), [operands[i] for i in places], types)
    result = rule(builder, call)
    if isinstance(result, relax.Call) and result.op.name == "relax.call_tir":
        kernel, taken = result.args[0], result.args[1].fields
        places = [next((i for i, o in enumerate(operands) if o.same_as(x)), -1) for x in taken]
        if -1 not in places and len(_kernels) < _MOST_KERNELS:  # Or else it took several calls.
            [type_] = result.ty_args
            types = list(type_.fields) if isinstance(type_, relax.TupleType) else [type_]
            _kernels[key] = kernel.name_hint, builder.get()[kernel], places, types
    return result


def operands_of(call: relax.Call) -> list[Any]:
    """Its arguments, with the fields of a tuple in the tuple's place."""
    return [x for arg in call.args for x in (arg.fields if isinstance(arg, relax.Tuple) else [arg])]
