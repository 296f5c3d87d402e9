"""What makes a library raise, where its kernels would compute nonsense."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from relay_gym.compilers.backends.relax.worker.lowering import type_of
from relay_gym.compilers.backends.relax.worker.tiled.code import Code, read


def guarded(module: tvm.IRModule, demands: Sequence[str]) -> tvm.IRModule:
    """The module with a `main` that checks its arguments first, and `demands` at the end."""
    main, builder = module["main"], relax.BlockBuilder(module)
    kept = len(main.ret_ty.fields) - len(demands)

    def call(name: str, function: Any, *operands: Any) -> Any:
        return builder.emit(relax.Call(builder.add_func(function, name), operands))

    with builder.function("guarded", main.params, pure=False):
        call("check_arguments", _taking(main.params), *main.params)
        results = builder.emit(main.body)
        outputs = [builder.emit(results[i]) for i in range(kept + len(demands))]
        for message, truths in zip(demands, outputs[kept:], strict=True):
            call("check_demand", _demanding(truths, message), truths)
        builder.emit_func_output(relax.Tuple(outputs[:kept]))
    module = builder.get()
    module["main"] = module["guarded"].with_attr("global_symbol", "main")
    del module["guarded"]
    return module


def _buffer(tensor: Any) -> Any:
    return tirx.decl_buffer(*type_of(tensor.ty), tensor.name, layout=None)


def _taking(tensors: Sequence[Any]) -> Any:
    """A function that does nothing. TVM gives it the checks of strides that tiled kernels lack."""
    return tirx.PrimFunc(list(map(_buffer, tensors)), tirx.Evaluate(0))


def _demanding(truths: Any, message: str) -> Any:
    code, buffer = Code(), _buffer(truths)
    with code.loop("i", 0, int(buffer.shape[0])) as i:
        kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(message)
        code.add(tirx.AssertStmt(read(buffer, i), kind, [text]))  # Not in the documented order.
    return tirx.PrimFunc([buffer], code.body())
