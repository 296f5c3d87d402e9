# compile-error in pass:ReorderTakeAfterMatmul: ValueError: Matmul requires the reduction length
# of the operands to be equal [linear_algebra.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32"), x1: R.Tensor((2,), dtype="int64"), x2: R.Tensor((2,), dtype="float32")) -> R.Tuple(R.Tensor((), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1,), dtype="float32") = R.flatten(x0)
            lv1: R.Tensor((2,), dtype="float32") = R.take(lv, x1, axis=0, mode="clip")
            lv2: R.Tensor((), dtype="float32") = R.matmul(x2, lv1, out_dtype=None)
            gv: R.Tuple(R.Tensor((), dtype="float32")) = (lv2,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.ReorderTakeAfterMatmul()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([-0.46380892], "float32").reshape((1,)),
    np.array([0, 3], "int64").reshape((2,)),
    np.array([0.90943736, 0.6934358], "float32").reshape((2,)),
]
run(inputs)
