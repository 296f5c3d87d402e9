# wrong-result in pass:ReorderTakeAfterMatmul: type
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 1), dtype="float16"), x1: R.Tensor((1,), dtype="int64"), x2: R.Tensor((1,), dtype="float16")) -> R.Tuple(R.Tensor((1,), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1), dtype="float16") = R.take(x0, x1, axis=1, mode="clip")
            lv1: R.Tensor((1,), dtype="float32") = R.matmul(x2, lv, out_dtype="float32")
            gv: R.Tuple(R.Tensor((1,), dtype="float32")) = (lv1,)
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
    np.array([-0.4639], "float16").reshape((1, 1)),
    np.array([0], "int64").reshape((1,)),
    np.array([0.9097], "float16").reshape((1,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([-0.42196512], "float32").reshape((1,)),
]
allowed = [
    np.array([0.005353316], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
