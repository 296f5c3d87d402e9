# compile-error in pass:UpdateParamType: Error: Cannot find ffi::Function main_gv in either Relax
# VM kernel library, or in TVM runtime ffi::Function registry, or in global Relax functions of the
# VM executable [vm.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((1,), dtype="bool"), R.Tensor((1,), dtype="bool")):
        with R.dataflow():
            lv: R.Tensor((1,), dtype="bool") = R.isinf(x0)
            lv1: R.Tensor((1,), dtype="bool") = R.ones(R.shape([1]), dtype="bool")
            gv: R.Tuple(R.Tensor((1,), dtype="bool"), R.Tensor((1,), dtype="bool")) = lv, lv1
            R.output(gv)
        return gv


def enclose(module: tvm.IRModule) -> tvm.IRModule:
    """Move the work into a local function, which captures every other parameter."""
    builder, main = relax.BlockBuilder(module), module["main"]
    passed = {param: relax.Var("passed", param.ty) for param in main.params[1::2]}
    local = relax.Function(list(passed), main.body, main.ret_ty)
    body = builder.normalize(relax.SeqExpr([], relax.Call(local, list(passed.values()))))
    params = [passed.get(param, param) for param in main.params]
    module["main"] = relax.Function(params, body, main.ret_ty, attrs=main.attrs)
    return module


def update_param_type(module: tvm.IRModule) -> tvm.IRModule:
    """Give each parameter the type that it has, from which TVM infers all others again."""
    return relax.transform.UpdateParamType(lambda param: param.ty)(module)


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = enclose(module)
        module = relax.transform.LambdaLift()(module)
        module = update_param_type(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.0047032], "float32").reshape((1,)),
]
run(inputs)
