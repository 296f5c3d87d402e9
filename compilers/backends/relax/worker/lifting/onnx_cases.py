"""One node of an ONNX model as a model of its own, and what ONNX's tools say that it computes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from relay_gym.graph.ir import Array, TensorType, Value

Arrays = Mapping[str, Array]
Runner = Callable[[onnx.ModelProto], Callable[[Arrays], Any]]

_SHORT_AXIS = 11


def onnx_runtime(model: onnx.ModelProto) -> Callable[[Arrays], Any]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None)


def onnx_reference(model: onnx.ModelProto) -> Callable[[Arrays], Any]:
    from onnx.reference import ReferenceEvaluator

    return functools.partial(ReferenceEvaluator(model).run, None)


def is_runnable(model: onnx.ModelProto, shapes: Mapping[str, Any]) -> bool:
    """Whether the model is valid at these shapes of its inputs, as far as a run can show."""
    weights = {each.name for each in model.graph.initializer}
    types = {
        x.name: x.type.tensor_type.elem_type for x in model.graph.input if x.name not in weights
    }
    for runner, make in itertools.product((onnx_runtime, onnx_reference), (np.ones, np.zeros)):
        with contextlib.suppress(Exception):
            dtypes = map(helper.tensor_dtype_to_np_dtype, types.values())
            runner(model)({n: make(shapes[n], t) for n, t in zip(types, dtypes, strict=True)})
            return True
    return False


class Case:
    """A node whose constant operands are initializers, and whose other operands are inputs.

    All names are made anew, so the same node in another layer has the same `key`.
    """

    def __init__(
        self, node: onnx.NodeProto, operands: Sequence[Any], used: Collection[str], opsets: Any
    ) -> None:
        self.label, self.op = label(node), str(node.op_type)
        self.operands = operands
        self.inputs: dict[str, TensorType] = {}
        self.model = onnx.ModelProto(ir_version=10, opset_import=opsets)
        self.opset = next((o.version for o in opsets if o.domain in ("", "ai.onnx")), 1)
        graph = self.model.graph
        graph.name = "case"
        names = [self._declare(f"x{i}", operand) for i, operand in enumerate(operands)]
        results = [name and f"y{i}" for i, name in enumerate(node.output)]
        self.node = graph.node.add(
            op_type=self.op, domain=node.domain, attribute=node.attribute, input=names
        )
        self.node.output.extend(results)
        for name, result in zip(node.output, results, strict=True):
            if name in used:
                graph.output.add(name=result)
        self.key: bytes = self.model.SerializeToString()

    def shrunk(self) -> Case:
        """The same node with short axes. That is valid only if nothing in it names a size."""

        def cut(operand: Any) -> Any:
            if isinstance(operand, Value):
                return operand._replace(shape=tuple(min(n, _SHORT_AXIS) for n in operand.shape))
            return None if operand is None else operand[..., *[slice(_SHORT_AXIS)] * operand.ndim]

        used = [output.name for output in self.model.graph.output]
        return Case(self.node, list(map(cut, self.operands)), used, self.model.opset_import)

    def _declare(self, name: str, operand: Any) -> str:
        graph = self.model.graph
        if isinstance(operand, list):
            items = [self._declare(f"{name}_{i}", item) for i, item in enumerate(operand)]
            op = "SequenceConstruct" if items else "SequenceEmpty"
            graph.node.append(helper.make_node(op, items, [name]))
        elif operand is None:
            return ""
        else:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(operand.dtype))
            declared = helper.make_tensor_value_info(name, element, operand.shape)
            if isinstance(operand, Value):
                self.inputs[name] = operand.type
                graph.input.append(declared)
            else:
                graph.value_info.append(declared)  # ONNX's inliner looks for the type there.
                graph.initializer.append(onnx.numpy_helper.from_array(operand, name))
        return name

    def answers(self, *runners: Runner) -> Iterator[tuple[Arrays, list[Array]]]:
        """Each probe that is valid for the node, with its results by the first that can run it."""
        for runner in runners or (onnx_runtime, onnx_reference):
            answered = False
            with contextlib.suppress(Exception):
                run = runner(self.model)
                for probe in self._probes():
                    with contextlib.suppress(Exception), np.errstate(all="ignore"):
                        results = [np.asarray(result) for result in flat(run(probe))]
                        answered = True
                        yield probe, results
            if answered:
                return

    def is_right(self, results: Sequence[Array], answer: Sequence[Array]) -> bool:
        """Whether only rounding parts them. ONNX leaves open what is not finite."""
        if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in answer]:
            return False
        for got, wanted in zip(results, answer, strict=True):
            judged = np.isfinite(wanted)
            if wanted.dtype.kind == "f":
                rtol = 2e-2 if wanted.dtype == "float16" else 1e-3
                atol = rtol * np.abs(wanted[judged], dtype=float).sum() / wanted.size + 1e-5
            else:  # Quantising breaks a tie in several ways.
                rtol, atol = 0, int("QuantizeLinear" in self.op or "QLinear" in self.op)
            if not np.allclose(got[judged], wanted[judged], rtol, atol):
                return False
        return True

    def _probes(self) -> Iterator[Arrays]:
        """Data of both signs, small positive data, ties, zeros and wide data. Some are indices."""
        rng = np.random.default_rng(0)
        ties = [-2.5, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5]
        ties += [np.nan, np.inf, -np.inf] * (self.op in ("IsInf", "IsNaN"))
        kinds: list[tuple[Callable[[Any], Any], Sequence[int]]] = [
            (rng.standard_normal, range(-7, 8)),
            (rng.random, [0, 1]),
            (functools.partial(rng.choice, ties), [-1, 0]),
            *((functools.partial(np.full, fill_value=x), [0]) for x in [0, *ties[9:]]),
        ]
        if len(self.inputs) == 1:  # In a product of two, it would magnify the rounding.
            kinds.append((functools.partial(rng.normal, 0, 20), range(-99, 100)))

        def drawn(type_: TensorType, floats: Callable[[Any], Any], integers: Any) -> Array:
            if "float" in type_.dtype:
                return np.asarray(floats(type_.shape), type_.dtype)
            data = np.asarray(rng.choice(integers, type_.shape))
            data = np.where(data, data, 3) if self.op in ("Div", "Mod") else data
            return np.asarray(data if type_.dtype[0] == "i" else np.abs(data), type_.dtype)

        most = max((math.prod(type_.shape) for type_ in self.inputs.values()), default=0)
        for kind in kinds * -(-32 // most) if most else kinds[:1]:
            yield {name: drawn(type_, *kind) for name, type_ in self.inputs.items()}


def label(node: onnx.NodeProto) -> str:
    if node.name:
        return f"the {node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that makes {', '.join(map(repr, node.output))}"


def flat(items: Any) -> list[Any]:
    """The tensors in nested lists."""
    if isinstance(items, list):
        return [tensor for item in items for tensor in flat(item)]
    return [] if items is None else [items]
