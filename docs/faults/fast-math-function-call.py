# compile-error in pass:FastMathTransform: AttributeError: 'GlobalVar' object has no attribute
# 'name' [fast_math.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((1,), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1,), dtype="float32") = R.exp(x0)
            gv: R.Tuple(R.Tensor((1,), dtype="float32")) = (lv,)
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


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = outline(module)
        module = relax.transform.RemoveUnusedOutputs()(module)
        module = relax.transform.FastMathTransform()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.90943736], "float32").reshape((1,)),
]
run(inputs)
