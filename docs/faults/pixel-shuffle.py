# compile-error in compile: AttributeError: module 'tvm.topi.nn' has no attribute 'pixel_shuffle'
# [nn.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 4, 1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 1, 2, 2), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1, 2, 2), dtype="float32") = R.nn.pixel_shuffle(x0, upscale_factor=2)
            gv: R.Tuple(R.Tensor((1, 1, 2, 2), dtype="float32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.0047032, 1.1128621, 1.3903646, 1.4286141], "float32").reshape((1, 4, 1, 1)),
]
run(inputs)
