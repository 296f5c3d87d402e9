# wrong-result in nn.attention: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import tirx as T
from tvm.tirx.layout import Axis
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 2, 1, 1), dtype="float32"), x1: R.Tensor((1, 2, 1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 2, 1, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 2, 1, 1), dtype="float32") = R.negative(x0)
            lv1: R.Tensor((1, 2, 1, 1), dtype="float32") = R.nn.attention(x0, lv, x1, scale=T.float32(1000.0), causal_mask="TopLeft", window_size=None)
            gv: R.Tuple(R.Tensor((1, 2, 1, 1), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.55414695, 1.0080204], "float32").reshape((1, 2, 1, 1)),
    np.array([-0.5881907, 1.4375473], "float32").reshape((1, 2, 1, 1)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([-0.5881907, -0.5881907], "float32").reshape((1, 2, 1, 1)),
]
allowed = [
    np.array([2.6223045e-06], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
