# compile-error in pass:FuseTransposeMatmul: TypeError: 'NoneType' object is not iterable
# [fuse_transpose_matmul.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 1, 1), dtype="float32"), x1: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((1, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1), dtype="float32") = R.permute_dims(x0, axes=None)
            lv1: R.Tensor((1, 1), dtype="float32") = R.matmul(x1, lv, out_dtype=None)
            gv: R.Tuple(R.Tensor((1, 1), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.FuseTransposeMatmul()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([-0.46380892], "float32").reshape((1, 1, 1)),
    np.array([0.90943736], "float32").reshape((1,)),
]
run(inputs)
