# compile-error in pass:CombineParallelMatmul: ValueError: In ir.Op(span=None,
# ty=ir.Type(span=None), name="relax.split", description="", arguments=(ir.ArgumentInfo(name="x",
# type_info="Tensor", description="The input tensor."),), attrs_type_key=" [op_common.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (icelake-server).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1,), dtype="float32"), x1: R.Tensor((1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1,), dtype="float32"), R.Tensor((1,), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 1), dtype="float32") = R.permute_dims(x1, axes=None)
            lv1: R.Tensor((1,), dtype="float32") = R.matmul(x0, lv, out_dtype=None)
            lv2: R.Tensor((1, 1), dtype="float32") = R.permute_dims(x1, axes=None)
            lv3: R.Tensor((1,), dtype="float32") = R.matmul(x0, lv2, out_dtype=None)
            gv: R.Tuple(R.Tensor((1,), dtype="float32"), R.Tensor((1,), dtype="float32")) = lv1, lv3
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.CombineParallelMatmul()(module)
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([-1.054788], "float32").reshape((1,)),
    np.array([-0.9212688], "float32").reshape((1, 1)),
]
run(inputs)
