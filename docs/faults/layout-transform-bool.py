# compile-error in compile: ScheduleError: ScheduleError: An error occurred in the schedule
# primitive 'transform_layout' [concrete_schedule.cc]
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver4).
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
    def main(x0: R.Tensor((2, 3), dtype="bool")) -> R.Tuple(R.Tensor((3, 2), dtype="bool")):
        with R.dataflow():
            lv: R.Tensor((3, 2), dtype="bool") = R.layout_transform(x0, index_map=T.index_map(lambda indices_0, indices_1: (indices_1, indices_0)), pad_value=None)
            gv: R.Tuple(R.Tensor((3, 2), dtype="bool")) = (lv,)
            R.output(gv)
        return gv


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([False, False, False, False, True, True], "bool").reshape((2, 3)),
]
run(inputs)
