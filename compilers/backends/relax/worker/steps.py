"""Steps that take more than one call of TVM. Each takes a module and returns one.

Standalone scripts quote these functions, so each uses nothing but `tvm` and `relax`.
`weights` holds the data of the last parameters of `main`.
"""

from __future__ import annotations

import tvm
from tvm import relax


def bind_params(module: tvm.IRModule, weights: list[tvm.runtime.Tensor]) -> tvm.IRModule:
    params = module["main"].params[len(module["main"].params) - len(weights) :]
    return relax.transform.BindParams("main", dict(zip(params, weights, strict=True)))(module)


def bind_symbolic_vars(module: tvm.IRModule) -> tvm.IRModule:
    """Bind each unknown size to a new one, so that the program still takes any size."""
    types = relax.TupleType([param.ty for param in module["main"].params])
    sizes = relax.analysis.definable_tir_vars_in_type(types)
    renamed = {size: tvm.tirx.Var(f"{size.name}_bound", "int64") for size in sizes}
    return relax.transform.BindSymbolicVars(renamed, "main")(module)


def update_param_type(module: tvm.IRModule) -> tvm.IRModule:
    """Give each parameter the type that it has, from which TVM infers all others again."""
    return relax.transform.UpdateParamType(lambda param: param.ty)(module)


def fuse_ops_by_pattern(
    module: tvm.IRModule, elementwise: bool, bind_constants: bool, annotate_codegen: bool
) -> tvm.IRModule:
    """The patterns of a library of products and convolutions, each with a bias and activation."""
    from tvm.relax.backend.utils import has_leaking_intermediate_variables
    from tvm.relax.dpl import is_op, wildcard

    def call(name: str, *operands: object) -> object:
        return is_op(f"relax.{name}")(*operands)

    patterns = []
    for name in ("matmul", "nn.conv1d", "nn.conv2d", "nn.conv3d"):
        product = call(name, wildcard(), wildcard())
        biased = call("add", product, wildcard())
        activation = is_op("relax.nn.relu") | is_op("relax.sigmoid") | is_op("relax.tanh")
        patterns += [activation(biased), activation(product), biased, product]
    if elementwise:
        patterns += [call(name, wildcard()) for name in ("nn.relu", "sigmoid", "tanh", "exp")]
        patterns += [call(name, wildcard(), wildcard()) for name in ("add", "multiply")]
    named: list[object] = [
        (f"library.pattern{i}", pattern, {}, lambda at: not has_leaking_intermediate_variables(at))
        for i, pattern in enumerate(patterns)
    ]
    return relax.transform.FuseOpsByPattern(named, bind_constants, annotate_codegen)(module)


def take_back(module: tvm.IRModule) -> tvm.IRModule:
    """Make private functions of those that were set aside for an external code generator."""
    for name, function in module.functions_items():
        if "Codegen" in function.attrs:
            module[name] = function.without_attr("Codegen").without_attr("global_symbol")
    return module


def unblock(module: tvm.IRModule) -> tvm.IRModule:
    """TVM has no CPU kernel for a convolution in NCHW4c, so that one operator runs in NCHW."""
    transform = relax.op.layout_transform

    class Unblocker(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, typed: relax.Call) -> relax.Expr:
            call = self.visit_expr_post_order(typed)
            a = call.attrs
            if call.op != tvm.ir.Op.get("relax.nn.conv2d") or a.kernel_layout != "OIHW4o":
                return call
            data = transform(call.args[0], lambda n, i, h, w, j: (n, 4 * i + j, h, w))
            weight = transform(call.args[1], lambda i, c, h, w, j: (4 * i + j, c, h, w))
            window = a.strides, a.padding, a.dilation, a.groups
            result = relax.op.nn.conv2d(data, weight, *window, out_dtype=str(typed.ty.dtype))
            result = self.builder_.emit(result)
            return transform(result, lambda n, c, h, w: (n, c // 4, h, w, c % 4))

    mutator = relax.expr_functor.mutator(Unblocker)(module)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = mutator.visit_expr(function)
    return module


def mark_weights(module: tvm.IRModule, weights: list[tvm.runtime.Tensor]) -> tvm.IRModule:
    main = module["main"]
    module["main"] = main.with_attr("num_input", len(main.params) - len(weights))
    return module


def call_as_before(module: tvm.IRModule, weights: list[tvm.runtime.Tensor]) -> tvm.IRModule:
    """Make `main` take the weights again, after a pass has bound, bundled or transformed them."""
    main = relax.utils.copy_with_new_vars(module["main"])
    params = [relax.Var("weight", relax.TensorType(w.shape, str(w.dtype))) for w in weights]
    if "num_input" not in main.attrs:
        module["main"] = relax.Function([*main.params, *params], main.body, attrs=main.attrs)
        return module
    inputs, passed = main.params[: int(main.attrs["num_input"])], [relax.Tuple(params)]
    for name, function in module.functions_items():
        if str(function.attrs.get("global_symbol")).endswith("transform_params"):
            module[name] = function.without_attr("global_symbol").without_attr("num_input")
            results = name(*passed)
            passed = [relax.TupleGetItem(results, i) for i in range(len(function.ret_ty.fields))]
    builder = relax.BlockBuilder(module)
    inner = module["main"].without_attr("global_symbol").without_attr("num_input")
    body = builder.normalize(relax.SeqExpr([], builder.add_func(inner, "inner")(*inputs, *passed)))
    outer = relax.Function([*inputs, *params], body).with_attr("global_symbol", "main")
    builder.update_func(module.get_global_var("main"), outer)
    return builder.get()


def outline(module: tvm.IRModule) -> tvm.IRModule:
    """Move the work into a private function with a tuple, an unused parameter and unused output."""
    builder, main = relax.BlockBuilder(module), module["main"]
    inner = builder.add_func(main.without_attr("global_symbol").without_attr("num_input"), "inner")
    params, others = (relax.utils.copy_with_new_vars(main).params for _ in range(2))
    packed = relax.Var("packed", relax.TupleType([param.ty for param in others]))
    result = inner(*(relax.TupleGetItem(packed, i) for i in range(len(params))))
    body = builder.normalize(relax.SeqExpr([], relax.Tuple([packed, result])))
    middle = relax.Function([packed, relax.Var("unused", relax.const(0).ty)], body)
    call = builder.add_func(middle, "middle")(relax.Tuple(params), relax.const(0))
    body = builder.normalize(relax.SeqExpr([], relax.TupleGetItem(call, 1)))
    builder.update_func(
        module.get_global_var("main"), relax.Function(params, body, attrs=main.attrs)
    )
    return builder.get()


def enclose(module: tvm.IRModule) -> tvm.IRModule:
    """Move the work into a local function, which captures every other parameter."""
    builder, main = relax.BlockBuilder(module), module["main"]
    passed = {param: relax.Var("passed", param.ty) for param in main.params[1::2]}
    local = relax.Function(list(passed), main.body, main.ret_ty)
    body = builder.normalize(relax.SeqExpr([], relax.Call(local, list(passed.values()))))
    params = [passed.get(param, param) for param in main.params]
    module["main"] = relax.Function(params, body, main.ret_ty, attrs=main.attrs)
    return module
