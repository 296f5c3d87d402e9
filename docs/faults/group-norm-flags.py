# wrong-result in nn.group_norm: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 1), dtype="float32"), x1: R.Tensor((1,), dtype="float32"), x2: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((1, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1), dtype="float32") = R.reshape(x0, R.shape([1, 1, 1]))
            lv1: R.Tensor((1, 1, 1), dtype="float32") = R.nn.group_norm(lv, x1, x2, num_groups=1, channel_axis=1, axes=[2], epsilon=1.0000000000000001e-05, center=False, scale=True)
            lv2: R.Tensor((1, 1), dtype="float32") = R.reshape(lv1, R.shape([1, 1]))
            gv: R.Tuple(R.Tensor((1, 1), dtype="float32")) = (lv2,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([-0.85791886], "float32").reshape((1, 1)),
    np.array([1.3519611], "float32").reshape((1,)),
    np.array([1.3184961], "float32").reshape((1,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([0.0], "float32").reshape((1, 1)),
]
allowed = [
    np.array([0.00052313093], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
