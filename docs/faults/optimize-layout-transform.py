# wrong-result in pass:OptimizeLayoutTransform: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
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
    def main(x0: R.Tensor((1, 2, 2, 2), dtype="float32")) -> R.Tuple(R.Tensor((1, 2, 2, 2), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 2, 2, 2), dtype="float32") = R.layout_transform(x0, index_map=T.index_map(lambda indices_0, indices_1, indices_2, indices_3: (indices_0, indices_1, indices_2, indices_3)), pad_value=None)
            lv1: R.Tensor((1, 2, 2, 2), dtype="float32") = R.layout_transform(lv, index_map=T.index_map(lambda indices_0, indices_1, indices_2, indices_3: (indices_0, indices_2, indices_3, indices_1)), pad_value=None)
            gv: R.Tuple(R.Tensor((1, 2, 2, 2), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.OptimizeLayoutTransform()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([
        0.90943736, 0.6934358, 1.3628284, 1.2019883, -0.51944494, 0.8891326, -1.45759,
        -0.8179521
    ], "float32").reshape((1, 2, 2, 2)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([
        0.90943736, -0.51944494, 0.6934358, 0.8891326, 1.3628284, -1.45759, 1.2019883,
        -0.8179521
    ], "float32").reshape((1, 2, 2, 2)),
]
allowed = [
    np.array([0.0], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
