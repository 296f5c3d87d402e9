# compile-error in compile: Divide by zero [const_fold.h]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (icelake-server).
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
    def main(x0: R.Tensor((1, 1, 1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1, 1), dtype="float32") = R.image.resize2d(x0, R.shape([1, 1]), roi=[T.float32(0.0), T.float32(0.0), T.float32(0.0), T.float32(0.0)], layout="NCHW", method="linear", coordinate_transformation_mode="align_corners", rounding_method="round_prefer_ceil", cubic_alpha=-0.5, cubic_exclude=0, extrapolation_value=0.0, out_dtype=None)
            gv: R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([-1.054788], "float32").reshape((1, 1, 1, 1)),
]
run(inputs)
