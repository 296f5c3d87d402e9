# compile-error in pass:ConvertLayout: ValueError: not enough values to unpack (expected N, got N)
# [resize.py]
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
    def main(x0: R.Tensor((1, 1, 1, 1, 1), dtype="float32"), x1: R.Tensor((1, 1, 1, 1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 1, 1, 1, 1), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1, 1, 1), dtype="float32") = R.nn.conv3d(x0, x1, strides=[1, 1, 1], padding=[0, 0, 0, 0, 0, 0], dilation=[1, 1, 1], groups=1, data_layout="NCDHW", kernel_layout="OIDHW", out_layout="NCDHW", out_dtype=None)
            lv1: R.Tensor((1, 1, 1, 1, 1), dtype="float32") = R.image.resize3d(lv, R.shape([1, 1, 1]), roi=[T.float32(0.0), T.float32(0.0), T.float32(0.0), T.float32(0.0), T.float32(0.0), T.float32(0.0)], layout="NDHWC", method="nearest_neighbor", coordinate_transformation_mode="half_pixel", rounding_method="floor", cubic_alpha=-0.5, cubic_exclude=0, extrapolation_value=0.0, out_dtype=None)
            gv: R.Tuple(R.Tensor((1, 1, 1, 1, 1), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.ConvertLayout({'relax.nn.conv1d': ['NWC', 'WIO'], 'relax.nn.conv2d': ['NHWC', 'HWIO'], 'relax.nn.conv3d': ['NDHWC', 'DHWIO']})(module)
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([-1.054788], "float32").reshape((1, 1, 1, 1, 1)),
    np.array([-0.9212688], "float32").reshape((1, 1, 1, 1, 1)),
]
run(inputs)
