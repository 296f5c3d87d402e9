# wrong-result in pass:FoldBatchnormToConv2D: values
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 2, 1, 1), dtype="float32"), constant_0: R.Tensor((2, 1, 1, 1), dtype="float32"), constant_1: R.Tensor((2,), dtype="float32"), constant_2: R.Tensor((2,), dtype="float32"), constant_3: R.Tensor((2,), dtype="float32"), constant_4: R.Tensor((2,), dtype="float32")) -> R.Tuple(R.Tensor((1, 2, 1, 2), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 2, 1, 2), dtype="float32") = R.nn.conv2d(x0, constant_0, strides=[1, 1], padding=[0, 0, 0, 0], dilation=[1, 1], groups=1, data_layout="NHWC", kernel_layout="OIHW", out_layout="NHWC", out_dtype=None)
            lv1: R.Tuple(R.Tensor((1, 2, 1, 2), dtype="float32"), R.Tensor((2,), dtype="float32"), R.Tensor((2,), dtype="float32")) = R.nn.batch_norm(lv, constant_1, constant_2, constant_3, constant_4, axis=1, epsilon=1.0000000000000001e-05, center=True, scale=True, momentum=0.10000000000000001, training=False)
            lv2: R.Tensor((1, 2, 1, 2), dtype="float32") = lv1[0]
            gv: R.Tuple(R.Tensor((1, 2, 1, 2), dtype="float32")) = (lv2,)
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
    'constant_0': np.array([1.9, 1.4], "float32").reshape((2, 1, 1, 1)),
    'constant_1': np.array([1.6, 1.3], "float32").reshape((2,)),
    'constant_2': np.array([1.9, 1.7], "float32").reshape((2,)),
    'constant_3': np.array([0.5, 1.8], "float32").reshape((2,)),
    'constant_4': np.array([0.6, 1.6], "float32").reshape((2,)),
}
inputs = [
    np.array([0.90943736, 0.6934358], "float32").reshape((1, 2, 1, 1)),
]
# What NumPy computes in float64, and the error that rounding can explain.
expected = [
    np.array([4.4363823, 3.497127, 1.2041458, 0.847811], "float32").reshape((1, 2, 1, 2)),
]
allowed = [
    np.array([1.8633556e-05], "float32").reshape(()),
]
for got, want, bound in zip(run(inputs), expected, allowed, strict=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"got {got.dtype} {got.shape}"
    close = (got == want) | (abs(got.astype(float) - want) <= bound) | np.isinf(bound)
    close |= np.isnan(got) & np.isnan(want)
    assert close.all(), f"wrong result:\n{got}\nexpected:\n{want}"
