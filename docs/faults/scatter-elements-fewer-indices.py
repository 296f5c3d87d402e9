# wrong-result in scatter_elements: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2, 2, 2), dtype="float32"), x1: R.Tensor((1, 2, 1), dtype="int64"), x2: R.Tensor((1, 2, 1), dtype="float32")) -> R.Tuple(R.Tensor((2, 2, 2), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2, 2, 2), dtype="float32") = R.scatter_elements(x0, x1, x2, axis=0, reduction="update")
            gv: R.Tuple(R.Tensor((2, 2, 2), dtype="float32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([
        0.90943736, 0.6934358, 1.3628284, 1.2019883, -0.51944494, 0.8891326, -1.45759,
        -0.8179521
    ], "float32").reshape((2, 2, 2)),
    np.array([1, 1], "int64").reshape((1, 2, 1)),
    np.array([-0.46380892, -0.2957735], "float32").reshape((1, 2, 1)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([
        0.90943736, 0.6934358, 1.3628284, 1.2019883, -0.46380892, 0.8891326, -0.2957735,
        -0.8179521
    ], "float32").reshape((2, 2, 2)),
]
allowed = [
    np.array([8.3419045e-06], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
