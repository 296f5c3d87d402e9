# compile-error in pass:ExpandMatmulOfSum: ValueError: PermuteDims expects the number of input
# axes to equal the ndim of the input tensor [manipulate.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32"), x1: R.Tensor((1, 1, 1), dtype="float32"), x2: R.Tensor((1, 1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 1, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1), dtype="float32") = R.add(x0, x1)
            lv1: R.Tensor((1, 1, 1), dtype="float32") = R.permute_dims(lv, axes=[0, 2, 1])
            lv2: R.Tensor((1, 1, 1), dtype="float32") = R.matmul(x2, lv1, out_dtype=None)
            gv: R.Tuple(R.Tensor((1, 1, 1), dtype="float32")) = (lv2,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.ExpandMatmulOfSum()(module)
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([-1.054788], "float32").reshape((1,)),
    np.array([-0.85791886], "float32").reshape((1, 1, 1)),
    np.array([1.0236324], "float32").reshape((1, 1, 1)),
]
run(inputs)
