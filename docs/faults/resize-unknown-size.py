# compile-error in compile: AttributeError: 'Div' object has no attribute 'value' [resize.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from typing import TypeVar
from tvm.script import ir as I
from tvm.script import tirx as T
from tvm.tirx.layout import Axis
from tvm.script import relax as R

n0 = TypeVar("n0")


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 1, n0, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1, 1), dtype="float32") = R.image.resize2d(x0, R.shape([1, 1]), roi=[T.float32(0.0), T.float32(0.0), T.float32(0.0), T.float32(0.0)], layout="NCHW", method="nearest_neighbor", coordinate_transformation_mode="asymmetric", rounding_method="floor", cubic_alpha=-0.5, cubic_exclude=0, extrapolation_value=0.0, out_dtype=None)
            gv: R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float32")) = (lv,)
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
run(inputs)

# The same program at another size.
inputs = [
    np.array([0.90943736, 0.6934358], "float32").reshape((1, 1, 2, 1)),
]
run(inputs)
