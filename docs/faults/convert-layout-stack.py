# compile-error in pass:ConvertLayout: IndexError: Index N out of bounds N [transform.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((2,), dtype="float32")) -> R.Tuple(R.Tensor((2, 2), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((2, 2), dtype="float32") = R.stack((x0, x0), axis=0)
            gv: R.Tuple(R.Tensor((2, 2), dtype="float32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.ConvertLayout({'relax.nn.conv1d': ['NWC', 'WIO'], 'relax.nn.conv2d': ['NHWC', 'HWIO'], 'relax.nn.conv3d': ['NDHWC', 'DHWIO']})(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.0047032, 1.1128621], "float32").reshape((2,)),
]
run(inputs)
