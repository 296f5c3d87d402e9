# wrong-result in image.resize: type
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
    def main(x0: R.Tensor((1, 1, 1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float16")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1, 1), dtype="float16") = R.image.resize2d(x0, R.shape([1, 1]), roi=[T.float32(0.0), T.float32(0.0), T.float32(0.0), T.float32(0.0)], layout="NCHW", method="linear", coordinate_transformation_mode="half_pixel", rounding_method="round_prefer_ceil", cubic_alpha=-0.5, cubic_exclude=0, extrapolation_value=0.0, out_dtype="float16")
            gv: R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float16")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.90943736], "float32").reshape((1, 1, 1, 1)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([0.9097], "float16").reshape((1, 1, 1, 1)),
]
allowed = [
    np.array([0.03907799], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
