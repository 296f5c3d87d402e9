"""Walk a Relax function, and hand each call to its rule.

Sizes are bound first, so shape arithmetic is done on the way, and functions are inlined.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from relay_gym.compilers.backends.relax.worker.lifting.arithmetic import ARITHMETIC_RULES
from relay_gym.compilers.backends.relax.worker.lifting.layers import LAYER_RULES
from relay_gym.compilers.backends.relax.worker.lifting.movement import MOVEMENT_RULES
from relay_gym.compilers.backends.relax.worker.lifting.norms import NORM_RULES
from relay_gym.compilers.backends.relax.worker.lifting.ordering import ORDERING_RULES
from relay_gym.compilers.backends.relax.worker.lifting.spatial import SPATIAL_RULES
from relay_gym.compilers.backends.relax.worker.lifting.tensors import TENSOR_RULES
from relay_gym.compilers.backends.relax.worker.lifting.writer import Rule, Writer
from relay_gym.compilers.runtime.worker.protocol import Unsupported
from relay_gym.core.errors import TypeCheckError, UsageError
from relay_gym.graph.ir import Graph, Kind, Value

Expr = Any

RULES: dict[str, Rule] = {
    **ARITHMETIC_RULES,
    **LAYER_RULES,
    **MOVEMENT_RULES,
    **NORM_RULES,
    **ORDERING_RULES,
    **SPATIAL_RULES,
    **TENSOR_RULES,
}
"""By the name of Relax's operator, without "relax."."""

_DEEPEST_CALL = 50


def lift(
    module: tvm.IRModule,
    leaves: Sequence[tuple[Kind, str]] | None = None,
    sizes: Mapping[str, int] | None = None,
    folding: bool = False,
) -> Graph:
    """The graph of a module's entry function, or `Unsupported` for what no graph can hold.

    `leaves` gives the kind and name of each argument; by default all are inputs under their own
    names. `sizes` binds every symbol in their shapes. `folding` is that of `Writer`.
    """
    function, to = entry(module), Writer(folding)
    scope = _Scope(module, to, 0)
    for symbol in symbols_of(function):
        scope.bind_size(symbol, (sizes or {})[symbol.name])
    leaves = leaves or [("input", parameter.name) for parameter in function.params]
    try:
        arguments = [
            scope.leaf(*leaf, parameter.ty)
            for leaf, parameter in zip(leaves, function.params, strict=True)
        ]
        return to.finish(list(_tensors(to, scope.call(function, arguments))))
    except (TypeCheckError, UsageError) as error:
        raise Unsupported(f"a graph cannot hold this: {error}") from None


def entry(module: tvm.IRModule) -> relax.Function:
    """`main`, or else the only Relax function that can be called from outside."""
    functions = {
        name.name_hint: function
        for name, function in module.functions.items()
        if isinstance(function, relax.Function)
    }
    public = [name for name, f in functions.items() if "global_symbol" in (f.attrs or {})]
    names = ["main"] if "main" in functions else public or list(functions)
    if not names:
        raise Unsupported("the module has no Relax function, and TIR cannot become a graph")
    if len(names) > 1:
        raise Unsupported(f"none of the functions {', '.join(sorted(names))} is called main")
    return functions[names[0]]


def symbols_of(function: relax.Function) -> list[Expr]:
    """The unknown sizes in the types of its arguments."""
    types = relax.TupleType([parameter.ty for parameter in function.params])
    return list(relax.analysis.tir_vars_in_type(types))


class _Closure(NamedTuple):
    function: relax.Function
    captured: list[Any]


class _Scope:
    """What the variables and sizes of one call of a function stand for."""

    def __init__(self, module: tvm.IRModule, to: Writer, depth: int) -> None:
        self.module, self.to, self.depth = module, to, depth
        self.known: dict[Expr, Any] = {}
        self.sizes = tvm.sym.Analyzer()

    def bind_size(self, symbol: Expr, size: int) -> None:
        self.known[symbol] = size
        self.sizes.bind(symbol, tirx.const(size, symbol.ty.dtype))

    def leaf(self, kind: Kind, name: str, type_: Any) -> Any:
        if isinstance(type_, relax.TupleType):
            return [self.leaf(kind, f"{name}_{i}", field) for i, field in enumerate(type_.fields)]
        if isinstance(type_, relax.ShapeType) and type_.values is not None:
            return [self.value(size) for size in type_.values]
        if not isinstance(type_, relax.TensorType) or type_.shape is None or not type_.dtype:
            raise Unsupported(f"the argument {name} is no tensor with a shape and a dtype: {type_}")
        make = self.to.builder.input if kind == "input" else self.to.builder.parameter
        return make(name, self.value(type_.shape), str(type_.dtype))

    def call(self, function: relax.Function, arguments: Sequence[Any]) -> Any:
        for parameter, argument in zip(function.params, arguments, strict=True):
            self.bind(parameter, argument)
        return self.value(function.body)

    def bind(self, variable: Expr, value: Any) -> None:
        self.known[variable] = value
        self.match(variable.ty, value, variable.name)

    def match(self, type_: Any, value: Any, name: str) -> None:
        """Learn the sizes that a type introduces, and hold the value against the others."""
        if isinstance(type_, relax.TupleType):
            for field, item in zip(type_.fields, value, strict=True):
                self.match(field, item, name)
            return
        declared = type_.shape if isinstance(type_, relax.TensorType) else type_
        if getattr(declared, "values", None) is None:
            return
        found = list(value.shape if isinstance(value, Value) else value)
        for size, number in zip(declared.values, found, strict=False):
            if isinstance(size, relax.Var) and size not in self.known:
                self.bind_size(size, number)
        if (wanted := [self.value(size) for size in declared.values]) != found:
            raise Unsupported(f"Relax gives {name} the shape {wanted}, and a graph {found}")

    def value(self, expression: Expr) -> Any:
        match expression:
            case relax.Var() if expression in self.known:
                return self.known[expression]
            case tirx.IntImm() | tirx.FloatImm():
                return expression.value
            case tvm.ir.GenericConst() if isinstance(expression.ty, relax.TensorType):
                return self.to.constant(expression.value.numpy())
            case relax.Tuple():
                return [self.value(field) for field in expression.fields]
            case relax.ShapeExpr():
                return [self.value(size) for size in expression.values]
            case relax.TupleGetItem():
                return self.value(expression.tuple_value)[expression.index]
            case relax.SeqExpr():
                for block in expression.blocks:
                    for binding in block.bindings:
                        self.bind(binding.var, self.value(binding.value))
                return self.value(expression.body)
            case relax.Function():
                return expression
            case relax.GlobalVar():
                return self.module[expression]
            case relax.If():
                raise Unsupported("a graph has no control flow, so it cannot hold an `if`")
            case relax.Call() if _is_relax(expression.op):
                return self.apply(expression)
        if tvm.ir.is_prim_expr(expression):
            if isinstance(number := self.sizes.simplify(expression), tirx.IntImm | tirx.FloatImm):
                return number.value
            raise Unsupported(f"the size {expression} is not known in advance")
        raise Unsupported(f"a graph cannot hold the {type(expression).__name__} {expression!s:.80}")

    def apply(self, call: relax.Call) -> Any:
        if not isinstance(call.op, tvm.ir.Op):
            if not isinstance(function := self.value(call.op), relax.Function):
                raise Unsupported(f"a graph cannot hold the TIR function {call.op.name_hint}")
            arguments = [self.value(argument) for argument in call.args]
            return self.inline(function, arguments, not isinstance(call.op, relax.GlobalVar))
        name = call.op.name.removeprefix("relax.")
        if name.startswith("call_tir"):
            raise Unsupported(f"a graph cannot hold the TIR function {call.args[0].name_hint}")
        operands = list(call.args)
        if name.startswith("call_") and isinstance(operands[0], relax.ExternFunc):
            name = operands.pop(0).global_symbol
        if name == "make_closure":
            return _Closure(*map(self.value, operands))
        if name in ("invoke_closure", "invoke_pure_closure"):
            (function, captured), arguments = map(self.value, operands)
            return self.inline(function, arguments + captured, is_local=False)
        if name not in RULES:
            raise Unsupported(f"a graph has no operator for Relax's {name}")
        values = [self.value(operand) for operand in operands]
        self.to.dtype = str(getattr(call.ty, "dtype", ""))
        return RULES[name](self.to, *values, **_attributes(call.attrs))

    def inline(self, function: relax.Function, arguments: Sequence[Any], is_local: bool) -> Any:
        if self.depth == _DEEPEST_CALL:
            raise Unsupported("a graph has no control flow, so it cannot hold a recursion")
        inner = _Scope(self.module, self.to, self.depth + 1)
        if is_local:  # A local function sees what is around it.
            for variable, value in self.known.items():
                if isinstance(value, int) and tvm.ir.is_prim_expr(variable):
                    inner.bind_size(variable, value)
            inner.known |= self.known
        return inner.call(function, arguments)


def _is_relax(callee: Expr) -> bool:
    return not isinstance(callee, tvm.ir.Op) or str(callee.name).startswith("relax.")


def _attributes(attrs: Any) -> dict[str, Any]:
    fields = () if attrs is None else type(attrs).__tvm_ffi_type_info__.fields
    return {field.name: _plain(getattr(attrs, field.name)) for field in fields}


def _plain(item: Any) -> Any:
    if isinstance(item, tvm_ffi.Array | tvm_ffi.Shape):
        return [_plain(element) for element in item]
    if isinstance(item, tirx.IntImm | tirx.FloatImm):
        return item.value
    return str(item) if isinstance(item, str | tvm.ir.PrimType) else item


def _tensors(to: Writer, result: Any) -> Iterator[Value]:
    """The outputs, with tuples flattened. A shape or a size becomes a constant."""
    if isinstance(result, Value):
        yield result
    elif isinstance(result, list) and not all(type(item) is int for item in result):
        for item in result:
            yield from _tensors(to, item)
    elif isinstance(result, relax.Function | _Closure):
        raise Unsupported("a graph cannot return a function")
    else:
        yield to.constant(result, "float32" if isinstance(result, float) else "int64")
