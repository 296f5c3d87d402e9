# compile-error in pass:FuseTransposeMatmul: AttributeError: 'TupleType' object has no attribute
# 'dtype' [fuse_transpose_matmul.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32"), x1: R.Tensor((2, 1), dtype="float32"), x2: R.Tensor((1, 2), dtype="float32")) -> R.Tuple(R.Tensor((2,), dtype="float32"), R.Tensor((1,), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 2), dtype="float32") = R.permute_dims(x1, axes=None)
            lv1: R.Tensor((2,), dtype="float32") = R.matmul(x0, lv, out_dtype=None)
            lv2: R.Tensor((2, 1), dtype="float32") = R.permute_dims(x2, axes=None)
            lv3: R.Tensor((1,), dtype="float32") = R.matmul(lv1, lv2, out_dtype=None)
            gv: R.Tuple(R.Tensor((2,), dtype="float32"), R.Tensor((1,), dtype="float32")) = lv1, lv3
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.AdjustMatmulOrder()(module)
        module = relax.transform.FuseTransposeMatmul()(module)
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.3184961], "float32").reshape((1,)),
    np.array([-0.85791886, 0.733113], "float32").reshape((2, 1)),
    np.array([0.2568244, 1.3578961], "float32").reshape((1, 2)),
]
run(inputs)
