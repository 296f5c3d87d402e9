# wrong-result in argmax: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2,), dtype="uint8")) -> R.Tuple(R.Tensor((), dtype="int32")):
        with R.dataflow():
            lv: R.Tensor((2,), dtype="uint8") = R.zeros_like(x0, dtype=None)
            lv1: R.Tensor((), dtype="int64") = R.argmax(lv, axis=None, keepdims=False)
            lv2: R.Tensor((), dtype="int32") = R.astype(lv1, dtype="int32")
            gv: R.Tuple(R.Tensor((), dtype="int32")) = (lv2,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1, 3], "uint8").reshape((2,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([0], "int32").reshape(()),
]
allowed = [
    np.array([0.0], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
