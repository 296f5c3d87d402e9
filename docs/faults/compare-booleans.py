# compile-error in compile: Check failed: (t.MatchesCode(DLDataTypeCode::kDLFloat)) is false
# [codegen_llvm.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (icelake-server).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="bool"), x1: R.Tensor((), dtype="bool")) -> R.Tuple(R.Tensor((1,), dtype="bool")):
        with R.dataflow():
            lv: R.Tensor((1,), dtype="bool") = R.greater(x0, x1)
            gv: R.Tuple(R.Tensor((1,), dtype="bool")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([False], "bool").reshape((1,)),
    np.array([True], "bool").reshape(()),
]
run(inputs)
