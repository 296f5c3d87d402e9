# wrong-result in nn.batch_norm: type
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 1), dtype="float16"), x1: R.Tensor((1,), dtype="float16"), x2: R.Tensor((1,), dtype="float16"), x3: R.Tensor((1,), dtype="float16"), x4: R.Tensor((1,), dtype="float16")) -> R.Tuple(R.Tensor((1, 1), dtype="float16")):
        with R.dataflow():
            lv: R.Tuple(R.Tensor((1, 1), dtype="float16"), R.Tensor((1,), dtype="float16"), R.Tensor((1,), dtype="float16")) = R.nn.batch_norm(x0, x1, x2, x3, x4, axis=1, epsilon=1.0000000000000001e-05, center=True, scale=True, momentum=0.10000000000000001, training=False)
            lv1: R.Tensor((1, 1), dtype="float16") = lv[0]
            gv: R.Tuple(R.Tensor((1, 1), dtype="float16")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.6006], "float16").reshape((1, 1)),
    np.array([-0.4492], "float16").reshape((1,)),
    np.array([1.318], "float16").reshape((1,)),
    np.array([1.328], "float16").reshape((1,)),
    np.array([0.4575], "float16").reshape((1,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([1.802], "float16").reshape((1, 1)),
]
allowed = [
    np.array([0.051662], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
