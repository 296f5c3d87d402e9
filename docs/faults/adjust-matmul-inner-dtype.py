# compile-error in pass:AdjustMatmulOrder: TypeError: Binary operators must have the same datatype
# for both operands [op_common.h]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float16"), x1: R.Tensor((1, 2), dtype="float16"), x2: R.Tensor((2,), dtype="float32")) -> R.Tuple(R.Tensor((), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2,), dtype="float32") = R.matmul(x0, x1, out_dtype="float32")
            lv1: R.Tensor((), dtype="float32") = R.matmul(lv, x2, out_dtype=None)
            gv: R.Tuple(R.Tensor((), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.AdjustMatmulOrder()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.9097], "float16").reshape((1,)),
    np.array([-0.4639, -0.2957], "float16").reshape((1, 2)),
    np.array([-1.3824198, -1.3600893], "float32").reshape((2,)),
]
run(inputs)
