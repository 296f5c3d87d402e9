"""A library's `main`: it picks a program by its arguments' shapes, and raises on nonsense."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from relay_gym.compilers.backends.relax.worker.lowering import type_of
from relay_gym.compilers.backends.relax.worker.tiled.code import Code, read


def guarded(programs: Sequence[tuple[tvm.IRModule, Sequence[str]]]) -> tvm.IRModule:
    """One module for a program at one or more sizes, each of which comes with its demands."""
    builder = relax.BlockBuilder()
    if len(programs) == 1:
        _add_program(builder, "main", *programs[0])
    else:
        _add_choice(
            builder, [_add_program(builder, f"size_{i}", *p) for i, p in enumerate(programs)]
        )
    return builder.get()


def _add_program(builder: Any, name: str, module: tvm.IRModule, demands: Sequence[str]) -> Any:
    """A function that checks its arguments first, and `demands` at the end."""
    main = _Mover(module, builder).visit_expr(module["main"])
    kept = len(main.ret_ty.fields) - len(demands)
    with builder.function(name, main.params, pure=False):
        _call(builder, "check_arguments", _taking(main.params), *main.params)
        results = builder.emit(main.body)
        outputs = [builder.emit(results[i]) for i in range(kept + len(demands))]
        for message, truths in zip(demands, outputs[kept:], strict=True):
            _call(builder, "check_demand", _demanding(truths, message), truths)
        return builder.emit_func_output(relax.Tuple(outputs[:kept]))


def _add_choice(builder: Any, functions: Sequence[Any]) -> None:
    """A `main` that calls the function whose types its arguments have."""
    signatures = [[type_of(each) for each in function.ty.params] for function in functions]
    arguments, sizes = [], []
    for i, (shape, dtype) in enumerate(signatures[0]):
        own = [tirx.Var(f"size_{i}_{axis}", "int64") for axis in range(len(shape))]
        arguments.append(relax.Var(f"argument_{i}", relax.TensorType(own, dtype)))
        sizes += own
    shapes = [[each.shape for each in signature] for signature in signatures]
    fits = [tirx.all(*map(tirx.Var.equal, sizes, itertools.chain(*each))) for each in shapes]
    message = f"the inputs must have the shapes {' or '.join(map(str, shapes))}"
    refusal = tirx.PrimFunc(sizes, _assertion(tirx.any(*fits), message))
    with builder.function("main", arguments, pure=False):
        _call(builder, "check_sizes", refusal, *sizes)
        result = relax.Call(functions[0], arguments)
        for fit, function in zip(fits[1:], functions[1:], strict=True):
            result = relax.If(fit, relax.Call(function, arguments), result)
        builder.emit_func_output(result)


@relax.expr_functor.mutator
class _Mover(relax.PyExprMutator):  # type: ignore[misc]
    """Takes the kernels that a function calls into another module."""

    def __init__(self, module: tvm.IRModule, builder: Any) -> None:
        super().__init__()
        self.module, self.builder = module, builder

    def visit_global_var_(self, name: Any) -> Any:
        return self.builder.add_func(self.module[name], name.name_hint)


def _call(builder: Any, name: str, function: Any, *operands: Any) -> None:
    builder.emit(relax.Call(builder.add_func(function, name), operands))


def _buffer(tensor: Any) -> Any:
    return tirx.decl_buffer(*type_of(tensor.ty), tensor.name, layout=None)


def _taking(tensors: Sequence[Any]) -> Any:
    """A function that does nothing. TVM gives it the checks of strides that tiled kernels lack."""
    return tirx.PrimFunc(list(map(_buffer, tensors)), tirx.Evaluate(0))


def _demanding(truths: Any, message: str) -> Any:
    """TVM would unroll a loop of nothing but assertions, however long."""
    code, buffer = Code(), _buffer(truths)
    code.store(least := code.buffer("least", 1, 1, "uint8"), 0, tirx.const(1, "uint8"))
    with code.loop("i", 0, int(buffer.shape[0])) as i:
        code.store(least, 0, read(least, 0) & tirx.Cast("uint8", read(buffer, i)))
    code.add(_assertion(read(least, 0) > 0, message))
    return tirx.PrimFunc([buffer], code.body())


def _assertion(truth: Any, message: str) -> Any:
    kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(message)
    return tirx.AssertStmt(truth, kind, [text])  # Not in the documented order.
