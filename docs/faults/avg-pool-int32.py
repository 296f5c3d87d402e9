# wrong-result in nn.avg_pool: type
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (icelake-server).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 1, 1), dtype="int32")) -> R.Tuple(R.Tensor((1, 1, 1), dtype="int32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1), dtype="int32") = R.nn.avg_pool1d(x0, pool_size=[1], strides=[1], dilation=[1], padding=[0, 0], ceil_mode=False, count_include_pad=False, layout="NCW", out_layout="NCW")
            gv: R.Tuple(R.Tensor((1, 1, 1), dtype="int32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1], "int32").reshape((1, 1, 1)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([1], "int32").reshape((1, 1, 1)),
]
allowed = [
    np.array([np.inf], "float32").reshape((1, 1, 1)),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
