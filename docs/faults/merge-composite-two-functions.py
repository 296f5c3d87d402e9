# compile-error in pass:MergeCompositeFunctions: Variable N could not be found in any group
# [fuse_ops.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2,), dtype="float32")) -> R.Tuple(R.Tensor((2,), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2,), dtype="float32") = R.negative(x0)
            gv: R.Tuple(R.Tensor((2,), dtype="float32")) = (lv,)
            R.output(gv)
        return gv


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


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = outline(module)
        module = relax.transform.RemoveUnusedOutputs()(module)
        module = fuse_ops_by_pattern(module, True, True, False)
        module = relax.transform.MergeCompositeFunctions()(module)
        module = take_back(module)
        module = relax.transform.LambdaLift()(module)
        module = relax.transform.InlinePrivateFunctions()(module)
        module = relax.transform.ConvertToDataflow()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.0047032, 1.1128621], "float32").reshape((2,)),
]
run(inputs)
