# wrong-result in nn.softplus: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2,), dtype="float16")) -> R.Tuple(R.Tensor((2,), dtype="float16")):
        with R.dataflow():
            lv: R.Tensor((2,), dtype="float16") = R.add(x0, R.const(14.0, "float16"))
            lv1: R.Tensor((2,), dtype="float16") = R.nn.softplus(lv, beta=1.0, threshold=20.0)
            gv: R.Tuple(R.Tensor((2,), dtype="float16")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.005, 1.113], "float16").reshape((2,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([15.01, 15.12], "float16").reshape((2,)),
]
allowed = [
    np.array([0.31597695], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
