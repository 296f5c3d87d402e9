# compile-error in pass:SplitLayoutRewritePreproc: There should be a compute block if there is
# only one subtree under the root [split_layout_rewrite_preproc.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32"), x1: R.Tensor((1,), dtype="float32")) -> R.Tuple(R.Tensor((1,), dtype="int32")):
        with R.dataflow():
            lv: R.Tensor((1,), dtype="int32") = R.bucketize(x1, x0, out_int32=True, right=False)
            gv: R.Tuple(R.Tensor((1,), dtype="int32")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.LegalizeOps()(module)
        module = relax.transform.SplitLayoutRewritePreproc()(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([1.0047032], "float32").reshape((1,)),
    np.array([-1.3411547], "float32").reshape((1,)),
]
run(inputs)
