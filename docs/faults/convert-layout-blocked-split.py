# crash in pass:ConvertLayout: the worker ended with SIGSEGV
# Seen with apache-tvm 0.27.0.post1, NumPy 2.4.6, Python 3.11.7, Linux x86_64 (znver3).
import numpy as np
import tvm
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R


@I.ir_module
class Module:
    @R.function
    def main(x0: R.Tensor((1, 4, 2, 3), dtype="float32"), x1: R.Tensor((4, 4, 1, 1), dtype="float32")) -> R.Tuple(R.Tensor((1, 4, 2, 3), dtype="float32")):
        with R.dataflow():
            lv: R.Tensor((1, 4, 2, 3), dtype="float32") = R.nn.conv2d(x0, x1, strides=[1, 1], padding=[0, 0, 0, 0], dilation=[1, 1], groups=1, data_layout="NCHW", kernel_layout="OIHW", out_layout="NCHW", out_dtype=None)
            lv1: R.Tensor((1, 4, 2, 3), dtype="float32") = R.split(lv, indices_or_sections=1, axis=1)
            gv: R.Tuple(R.Tensor((1, 4, 2, 3), dtype="float32")) = (lv1,)
            R.output(gv)
        return gv


def unblock(module: tvm.IRModule) -> tvm.IRModule:
    """TVM has no CPU kernel for a convolution in NCHW4c, so that one operator runs in NCHW."""
    transform = relax.op.layout_transform

    class Unblocker(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, typed: relax.Call) -> relax.Expr:
            call = self.visit_expr_post_order(typed)
            a = call.attrs
            if call.op != tvm.ir.Op.get("relax.nn.conv2d") or a.kernel_layout != "OIHW4o":
                return call
            data = transform(call.args[0], lambda n, i, h, w, j: (n, 4 * i + j, h, w))
            weight = transform(call.args[1], lambda i, c, h, w, j: (4 * i + j, c, h, w))
            window = a.strides, a.padding, a.dilation, a.groups
            result = relax.op.nn.conv2d(data, weight, *window, out_dtype=str(typed.ty.dtype))
            result = self.builder_.emit(result)
            return transform(result, lambda n, c, h, w: (n, c // 4, h, w, c % 4))

    mutator = relax.expr_functor.mutator(Unblocker)(module)
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = mutator.visit_expr(function)
    return module


def run(inputs):
    module = Module
    target = tvm.target.Target({'kind': 'llvm'})
    with target:
        module = relax.transform.ConvertLayout({'relax.nn.conv2d': ['NCHW4c', 'OIHW4o']})(module)
        module = unblock(module)
    executable = tvm.compile(module, target)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]


inputs = [
    np.array([
        0.90943736, 0.6934358, 1.3628284, 1.2019883, -0.51944494, 0.8891326, -1.45759,
        -0.8179521, -0.7895854, -0.94222695, -0.84776616, 1.1629077, 0.76323605, 1.309767,
        -0.7796858, -1.1001374, -0.6928072, -0.90934706, -0.7797929, 0.7809085, 1.267072,
        0.71414983, 1.2313516, -1.3390799
    ], "float32").reshape((1, 4, 2, 3)),
    np.array([
        -0.46380892, -0.2957735, 1.415678, 0.79461986, -0.45523444, 0.4862898, -0.8937834,
        0.2989446, 0.54863167, -0.9546671, -0.3726105, 1.3132365, -0.31959194, 1.0764878,
        -0.5077046, 0.29253724
    ], "float32").reshape((4, 4, 1, 1)),
]
run(inputs)
