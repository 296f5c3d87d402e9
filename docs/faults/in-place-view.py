# wrong-result in pass:DataflowUseInplaceCalls: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="int32"), x1: R.Tensor((1,), dtype="int32")) -> R.Tuple(R.Tensor((1,), dtype="int32"), R.Tensor((1,), dtype="int32")):
        with R.dataflow():
            lv: R.Tensor((1,), dtype="int32") = R.add(x0, x0)
            lv1: R.Tensor((1,), dtype="int32") = R.strided_slice(lv, (0,), (0,), (-2,), (-2,), assume_inbound=False)
            lv2: R.Tensor((1,), dtype="int32") = R.add(lv, x1)
            gv: R.Tuple(R.Tensor((1,), dtype="int32"), R.Tensor((1,), dtype="int32")) = lv1, lv2
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.DataflowUseInplaceCalls()(module)
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1], "int32").reshape((1,)),
    np.array([1], "int32").reshape((1,)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([2], "int32").reshape((1,)),
    np.array([3], "int32").reshape((1,)),
]
allowed = [
    np.array([0.0], "float32").reshape(()),
    np.array([0.0], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
