# compile-error in pass:FoldBatchnormToConv2D: TypeError: Binary operators must have the same
# datatype for both operands [op_common.h]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 1, 1, 1), dtype="float64"), constant_0: R.Tensor((1, 1, 1, 1), dtype="float64"), constant_1: R.Tensor((1,), dtype="float64"), constant_2: R.Tensor((1,), dtype="float64"), constant_3: R.Tensor((1,), dtype="float64"), constant_4: R.Tensor((1,), dtype="float64")) -> R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float64")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 1, 1), dtype="float64") = R.nn.conv2d(x0, constant_0, strides=[1, 1], padding=[0, 0, 0, 0], dilation=[1, 1], groups=1, data_layout="NCHW", kernel_layout="OIHW", out_layout="NCHW", out_dtype=None)
            lv1: R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float64"), R.Tensor((1,), dtype="float64"), R.Tensor((1,), dtype="float64")) = R.nn.batch_norm(lv, constant_1, constant_2, constant_3, constant_4, axis=1, epsilon=1.0000000000000001e-05, center=True, scale=True, momentum=0.10000000000000001, training=False)
            lv2: R.Tensor((1, 1, 1, 1), dtype="float64") = lv1[0]
            gv: R.Tuple(R.Tensor((1, 1, 1, 1), dtype="float64")) = (lv2,)
            R.output(gv)
        return gv


def run(inputs):
    module = relax.transform.BindParams("main", constants)(Module)
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.FoldBatchnormToConv2D()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


constants = {
    'constant_0': np.array([0.5], "float64").reshape((1, 1, 1, 1)),
    'constant_1': np.array([0.7], "float64").reshape((1,)),
    'constant_2': np.array([1.5], "float64").reshape((1,)),
    'constant_3': np.array([1.5], "float64").reshape((1,)),
    'constant_4': np.array([1.4], "float64").reshape((1,)),
}
inputs = [
    np.array([0.9094373832402864], "float64").reshape((1, 1, 1, 1)),
]
run(inputs)
