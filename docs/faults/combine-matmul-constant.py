# compile-error in pass:CombineParallelMatmul: TypeError: Cannot treat type `ir.GenericConst` as
# type `ir.Var` [transform.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2, 1), dtype="float32"), x1: R.Tensor((1, 1), dtype="float32"), constant_0: R.Tensor((1, 1), dtype="float32")) -> R.Tuple(R.Tensor((2, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2, 1), dtype="float32") = R.matmul(x0, constant_0, out_dtype=None)
            lv1: R.Tensor((2, 1), dtype="float32") = R.matmul(lv, x1, out_dtype=None)
            gv: R.Tuple(R.Tensor((2, 1), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = relax.transform.BindParams("main", constants)(Module)
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.AdjustMatmulOrder()(module)
        module = relax.transform.CombineParallelMatmul()(module)
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


constants = {
    'constant_0': np.array([1.1621094], "float32").reshape((1, 1)),
}
inputs = [
    np.array([-1.2624002, -0.671529], "float32").reshape((2, 1)),
    np.array([1.4394269], "float32").reshape((1, 1)),
]
run(inputs)
