# compile-error in pass:ToMixedPrecision: Expected TensorType, but got T.DTYPE
# [infer_amp_utils.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2, 2), dtype="float32"), x1: R.Tensor((1, 2), dtype="float32")) -> R.Tuple(R.Tensor((2, 2), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2, 2), dtype="float32") = R.permute_dims(x0, axes=None)
            lv1: R.Tensor((2, 2), dtype="float32") = R.matmul(x0, lv, out_dtype=None)
            lv2: R.Tensor((2, 2), dtype="float32") = R.slice_scatter(lv1, x1, 0, 1, 1, axis=0)
            gv: R.Tuple(R.Tensor((2, 2), dtype="float32")) = (lv2,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.ToMixedPrecision()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.0047032, 1.1128621, 1.3903646, 1.4286141], "float32").reshape((2, 2)),
    np.array([-1.3411547, -0.39506474], "float32").reshape((1, 2)),
]
run(inputs)
