"""Tasks that compile and run a user's own program, with no graph of ours in between.

They stand in for `Checker.execute`. Without `arguments`, they only compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.worker.gaps import declared_gaps
from relay_gym.compilers.backends.relax.worker.lifting.from_script import module_of
from relay_gym.compilers.backends.relax.worker.lifting.walk import entry, symbols_of
from relay_gym.compilers.backends.relax.worker.tasks import compiled
from relay_gym.compilers.runtime.worker.protocol import NOTHING_RAN, Unsupported, stage
from relay_gym.graph.ir import Array


@declared_gaps()
def execute_onnx(
    model: bytes,
    shapes: Mapping[str, Sequence[int | str]],
    sizes: Mapping[str, int],
    weights: Mapping[str, Array],
    program: Program,
    arguments: Sequence[Array] | None,
    **pipeline: Any,
) -> list[Array]:
    """`weights` are those that the graph has no parameters for. All become initializers again."""
    import onnx.inliner

    from relay_gym.compilers.backends.relax.worker.lifting.onnx_cases import is_runnable

    stage("import")
    proto, graph = onnx.load_from_string(model), program.graph
    proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    names = [value.name for value in graph.inputs + graph.parameters]
    given = {**weights, **dict(zip(names, arguments or (), strict=False))}
    inputs = [given.pop(value.name) for value in graph.inputs]
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in given.items())
    bound = {name: [sizes.get(str(n), n) for n in shape] for name, shape in shapes.items()}
    if arguments is None and not is_runnable(proto, bound):
        raise Unsupported("ONNX's own tools cannot run it at these sizes")
    module = _imported(proto, bound)
    main = compiled(_with_main(module), program, (), **pipeline)
    if arguments is None:
        raise Unsupported(NOTHING_RAN)
    stage("run")
    return _arrays(main(*map(tvm.runtime.tensor, inputs)))


def as_tvm_runs(model: Any) -> Callable[[Mapping[str, Array]], list[Array]]:
    """An ONNX model under TVM's importer and default build."""
    main = relax.VirtualMachine(tvm.compile(_imported(model, {}), "llvm"), tvm.cpu())["main"]
    return lambda inputs: _arrays(main(*map(tvm.runtime.tensor, inputs.values())))


def _imported(model: Any, shapes: Mapping[str, Any]) -> tvm.IRModule:
    from tvm.relax.frontend.onnx import from_onnx

    return from_onnx(model, dict(shapes))


@declared_gaps()
def execute_script(
    text: str,
    dims: Mapping[str, int],
    default: int,
    program: Program,
    arguments: Sequence[Array] | None,
    again: Sequence[Sequence[Array]] = (),
    **pipeline: Any,
) -> list[Array]:
    module = module_of(text)
    function = entry(module)
    weights = (arguments or ())[int((function.attrs or {}).get("num_input", 1 << 30)) :]
    main = compiled(_with_main(module), program, weights, **pipeline)
    if arguments is None:
        raise Unsupported(NOTHING_RAN)
    stage("run")
    outputs = []
    for arrays in (arguments, *again):
        sizes = {symbol.name: dims.get(symbol.name, default) for symbol in symbols_of(function)}
        for value, array in zip(program.graph.inputs, arrays, strict=True):
            sizes.update(zip(value.symbols, array.shape, strict=False))
        left = iter(arrays)
        outputs += _arrays(main(*(_packed(each.ty, left, sizes) for each in function.params)))
    return outputs


def _with_main(module: tvm.IRModule) -> tvm.IRModule:
    """Our pipelines call `main`, and say for themselves which of its arguments are weights."""
    function = entry(module)
    for name, other in module.functions_items():
        if other.same_as(function) and name.name_hint != "main":
            del module[name]
    module["main"] = function.with_attr("global_symbol", "main").without_attr("num_input")
    return module


def _packed(type_: Any, arrays: Iterator[Array], sizes: Mapping[str, int]) -> Any:
    """An argument of this type, from the graph's inputs, in which tuples are flattened."""
    if isinstance(type_, relax.TupleType):
        return [_packed(field, arrays, sizes) for field in type_.fields]
    if isinstance(type_, relax.ShapeType):
        known = {symbol: sizes[symbol.name] for symbol in relax.analysis.tir_vars_in_type(type_)}
        analyzer = tvm.sym.Analyzer()
        for symbol, size in known.items():
            analyzer.bind(symbol, tvm.tirx.const(size, symbol.ty.dtype))
        return tvm_ffi.Shape([int(analyzer.simplify(size)) for size in type_.values])
    return tvm.runtime.tensor(next(arrays))


def _arrays(result: Any) -> list[Array]:
    """The outputs as a graph gives them."""
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, tvm.ir.Array) and not all(type(item) is int for item in result):
        return [array for item in result for array in _arrays(item)]
    return [np.asarray(result, "float32" if isinstance(result, float) else "int64")]
