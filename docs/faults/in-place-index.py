# compile-error in pass:DataflowUseInplaceCalls: ValueError: In-place index N is out of range
# (must be between N and N, inclusive, but is N) [op.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((1,), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1,), dtype="float32") = R.exp(x0)
            lv1: R.Tensor((1,), dtype="float32") = R.add(R.const(2.0, "float32"), lv)
            gv: R.Tuple(R.Tensor((1,), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.DataflowUseInplaceCalls()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([0.90943736], "float32").reshape((1,)),
]
run(inputs)
