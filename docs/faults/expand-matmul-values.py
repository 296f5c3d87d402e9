# wrong-result in pass:ExpandMatmulOfSum: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2, 1), dtype="float32"), x1: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((2, 1), dtype="float32"), R.Tensor((2, 2), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2, 1), dtype="float32") = R.add(x0, x1)
            lv1: R.Tensor((1, 2), dtype="float32") = R.permute_dims(lv, axes=None)
            lv2: R.Tensor((2, 2), dtype="float32") = R.matmul(x0, lv1, out_dtype=None)
            gv: R.Tuple(R.Tensor((2, 1), dtype="float32"), R.Tensor((2, 2), dtype="float32")) = lv, lv2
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
    np.array([0.2568244, 1.3578961], "float32").reshape((2, 1)),
    np.array([-0.85791886], "float32").reshape((1,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([-0.6010945, 0.49997723], "float32").reshape((2, 1)),
    np.array([-0.15437573, 0.12840636, -0.8162238, 0.6789171], "float32").reshape((2, 2)),
]
allowed = [
    np.array([2.2257298e-06], "float32").reshape(()),
    np.array([3.3069327e-06], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
