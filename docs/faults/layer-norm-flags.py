# wrong-result in nn.layer_norm: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2, 1), dtype="float32"), x1: R.Tensor((2,), dtype="float32"), x2: R.Tensor((2,), dtype="float32")) -> R.Tuple(R.Tensor((2, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2, 1), dtype="float32") = R.nn.layer_norm(x0, x1, x2, axes=[-2], epsilon=1.0000000000000001e-05, center=True, scale=False)
            gv: R.Tuple(R.Tensor((2, 1), dtype="float32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.2568244, 1.3578961], "float32").reshape((2, 1)),
    np.array([-0.8402591, 1.0396519], "float32").reshape((2,)),
    np.array([1.3184961, 1.1000344], "float32").reshape((2,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([0.31851262, 2.1000178], "float32").reshape((2, 1)),
]
allowed = [
    np.array([1.4298085e-05], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
