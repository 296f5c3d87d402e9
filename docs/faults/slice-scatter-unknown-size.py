# compile-error in compile: ValueError: Expect value to be constant int [utils.py]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from typing import TypeVar
from tvm.script import ir as I
from tvm.script import relax as R

n0 = TypeVar("n0")


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((n0,), dtype="float32"), x1: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((n0,), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((n0,), dtype="float32") = R.slice_scatter(x0, x1, 0, 1, 1, axis=0)
            gv: R.Tuple(R.Tensor((n0,), dtype="float32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.90943736], "float32").reshape((1,)),
    np.array([-0.46380892], "float32").reshape((1,)),
]
run(inputs)

# The same program at another size.
inputs = [
    np.array([0.90943736, 0.6934358], "float32").reshape((2,)),
    np.array([-0.46380892], "float32").reshape((1,)),
]
run(inputs)
