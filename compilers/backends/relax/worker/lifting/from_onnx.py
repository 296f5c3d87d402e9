"""The tasks that read an ONNX model into a graph, one node at a time.

All sizes are bound, so ONNX Runtime folds the arithmetic on shapes, and TVM's importer sees none of
it. Every other node goes through the importer alone, and counts only if that agrees with ONNX.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from relay_gym.compilers.backends.relax.backend import without_weights
from relay_gym.compilers.backends.relax.worker.lifting.onnx_cases import (
    Case,
    flat,
    label,
    onnx_reference,
    onnx_runtime,
)
from relay_gym.compilers.backends.relax.worker.lifting.onnx_importer import by_importer
from relay_gym.compilers.backends.relax.worker.lifting.onnx_mends import mended
from relay_gym.compilers.backends.relax.worker.lifting.own_modules import as_tvm_runs
from relay_gym.compilers.backends.relax.worker.lifting.unknown_sizes import (
    Sizes,
    with_unknown_sizes,
)
from relay_gym.compilers.backends.relax.worker.lifting.writer import Writer
from relay_gym.compilers.runtime.worker.protocol import Unsupported, stage
from relay_gym.core.errors import Error
from relay_gym.graph.ir import DTYPES, Array, Graph, Value
from relay_gym.graph.reference import evaluate
from relay_gym.graph.text.syntax import MAX_OPERATORS

Shapes = Mapping[str, Sequence[int | str]]
"""Those of a model's inputs, with the names of unknown sizes."""

_PLAIN = set("Add Concat Conv Gather Gemm MatMul Mul Relu Reshape Sub Transpose".split())  # noqa: SIM905
"""The importer is trusted with these where a trial would be costly."""
_AT_ANY_SIZE = """
Abs BatchNormalization Cast Clip DequantizeLinear Div DynamicQuantizeLinear Elu Equal Erf Exp Gelu
Greater HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu Less Log LogSoftmax
MatMulInteger Max Min Neg Pow QuantizeLinear ReduceMax ReduceMean ReduceMin ReduceSum Round Sigmoid
Softmax Softplus Sqrt Tanh Where""".split()  # noqa: SIM905
"""These are then tried on small tensors."""
_BY_PLACE = """
AveragePool ConvTranspose CumSum Einsum Expand Flatten GlobalAveragePool MaxPool Pad Resize Slice
Split Squeeze Tile Unsqueeze""".split()  # noqa: SIM905
"""These get one probe, since what may go wrong in them is which elements they read."""
_COSTLY_ELEMENTS = 1 << 16
_SLICE = onnx.helper.make_node("Slice", ["x", "starts", "ends", "axes"], ["y"])
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_SEQUENCES = ("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitTo")


def imported(
    model: bytes, shapes: Shapes, sizes: Sizes, weights: Mapping[str, Array | None]
) -> Graph | None:
    """The graph without its weights' data, or None if that of one which was not sent is needed."""
    proto = _inlined(model)

    def lifted(at: Sizes) -> Graph:
        return _Reader(proto, trying=at == sizes).read(shapes, at, weights)

    symbols = {name: [size if size in sizes else "" for size in s] for name, s in shapes.items()}
    try:
        if any(node.op_type == "If" for node in proto.graph.node):
            return lifted(sizes)  # Another size may take the other branch.
        return with_unknown_sizes(lifted, sizes, symbols)  # type: ignore[arg-type]
    except _WeightsNeeded:
        return None


def misread(
    model: bytes, shapes: Shapes, sizes: Sizes, weights: Mapping[str, Array]
) -> tuple[str, str] | None:
    """The operator and the label of the first node whose meaning TVM's importer changes.

    ONNX Runtime and ONNX's reference each have faults, so all that can run it must disagree.
    """
    reader = _Reader(_inlined(model))
    with contextlib.suppress(Exception):
        reader.read(shapes, sizes, weights)
    for case in reader.doubtful:
        with contextlib.suppress(Exception):
            run = as_tvm_runs(case.model)
            agreements: list[bool] = []
            for runner in (onnx_runtime, onnx_reference):
                if not any(agreements) and (answers := list(case.answers(runner))):
                    agreements.append(all(case.is_right(run(x), y) for x, y in answers))
            if agreements and not any(agreements):
                return case.op, case.label
    return None


def check(model: bytes) -> None:
    stage("infer")
    onnx.checker.check_model(model, full_check=True)


def _inlined(model: bytes) -> onnx.ModelProto:
    stage("import")
    proto = onnx.load_from_string(model)
    proto = onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    if len(proto.graph.node) > MAX_OPERATORS:
        raise Unsupported(f"a program is limited to {MAX_OPERATORS:,} operators")
    return proto


class _WeightsNeeded(Exception):
    """A node has to see the values of a weight, and they were not sent."""


class _Reader:
    """A name stands for an array if it is constant, for a list if a sequence, or for a `Value`."""

    def __init__(self, model: onnx.ModelProto, trying: bool = True) -> None:
        self.model, self.trying = model, trying
        self.to = Writer(folding=True)
        self.known: dict[str, Any] = {"": None}
        self.solved: dict[bytes, Graph | list[Array]] = {}
        self.seen: set[str] = set()
        """The weights whose values have shaped the graph."""
        self.doubtful: list[Case] = []
        """The cases that the importer was not trusted with."""

    def read(self, shapes: Shapes, sizes: Sizes, weights: Mapping[str, Array | None]) -> Graph:
        builder = self.to.builder
        if self.model.graph.sparse_initializer:
            raise Unsupported("TVM's importer does not read sparse weights")
        for given in self.model.graph.input:
            name, dtype = given.name, _dtype(given)
            shape = [sizes[size] if isinstance(size, str) else size for size in shapes[name]]
            if 0 in shape:
                raise Unsupported(f"the input {name} has no elements")
            if name in weights:
                self.known[name] = builder.parameter(name, shape, dtype, weights[name])
            else:
                self.known[name] = builder.input(name, shape, dtype)
        outputs = flat(self._walk(self.model.graph))
        stage("import")
        try:
            graph = self.to.finish(
                [x if type(x) is Value else self.to.constant(x) for x in outputs]
            )
        except Error as error:
            raise Unsupported(f"a graph cannot hold its output: {error}") from None
        seen = (
            v._replace(kind="constant", name="") for v in graph.parameters if v.name in self.seen
        )
        return without_weights(graph.with_values(seen))

    def _walk(self, graph: onnx.GraphProto) -> list[Any]:
        self.known |= {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        used = _used(graph)
        for node in graph.node:
            if names := [name for name in node.output if name in used]:
                try:
                    results = self._node(node, [self.known[name] for name in node.input], used)
                except Exception as error:
                    stage(f"import of {label(node)}")
                    raise Unsupported(error) if isinstance(error, Error) else error from None
                self.known.update(zip(names, results, strict=True))
        return [self.known[output.name] for output in graph.output]

    def _node(self, node: onnx.NodeProto, operands: list[Any], used: Collection[str]) -> list[Any]:
        """If it cannot be read, operands that follow from weights alone become constants."""
        try:
            return self._results(node, operands, used)
        except _WeightsNeeded:
            raise
        except Exception:
            settled = [self._settled(operand) for operand in operands]
            if all(new is old for new, old in zip(settled, operands, strict=True)):
                raise
        return self._results(node, settled, used)

    def _settled(self, operand: Any) -> Any:
        if not isinstance(operand, Value) or (needed := self.to.needed_for([operand])).inputs:
            return operand
        if any(weight.data is None for weight in needed.parameters):
            raise _WeightsNeeded
        self.seen.update(weight.name for weight in needed.parameters)
        return evaluate(needed)[0]

    def _results(
        self, node: onnx.NodeProto, operands: list[Any], used: Collection[str]
    ) -> list[Any]:
        attrs = {each.name: each for each in node.attribute}
        match node.op_type:
            case "Identity":
                return operands
            case "Shape":
                start, end = (attrs[name].i if name in attrs else None for name in ("start", "end"))
                return [np.array(operands[0].shape[start:end], "int64")]
            case "Size":
                return [np.array(operands[0].size, "int64")]
            case "CastLike":
                operands = [operands[0], np.zeros((), operands[1].dtype)]
            case "Split" if isinstance(lengths := operands[-1], np.ndarray) and 0 in lengths:
                if operands[1:]:  # An empty part has to become a constant, as that of a slice does.
                    axis, ends = attrs["axis"].i if "axis" in attrs else 0, lengths.cumsum()
                    cuts = np.transpose([ends - lengths, ends, [axis] * len(ends)])[..., None]
                    return [
                        self._results(_SLICE, [operands[0], *cut], _SLICE.output)[0]
                        for name, cut in zip(node.output, cuts, strict=True)
                        if name in used
                    ]
            case "If" if isinstance(operands[0], Value):
                raise Unsupported("it branches on the data, and a graph has no control flow")
            case "If":
                results = self._walk(attrs["then_branch" if operands[0] else "else_branch"].g)
                return [x for name, x in zip(node.output, results, strict=True) if name in used]
            case _ if any(each.HasField("g") for each in node.attribute):
                raise Unsupported("it has a subgraph, and a graph has no control flow")
            case op if op.startswith(_RANDOM):
                raise Unsupported("a graph draws no random numbers")
        case = Case(node, operands, used, self.model.opset_import)
        if case.key not in self.solved:
            stage(f"import of {case.label}")
            self.solved[case.key] = self._solution(case)
        if isinstance(found := self.solved[case.key], Graph):
            made = self.to.builder.extend(
                found, [x for x in flat(operands) if isinstance(x, Value)]
            )
            results = [value.data if value.kind == "constant" else value for value in made]
        else:
            results = list(found)
        return [results] if node.op_type.startswith(_SEQUENCES) else results

    def _solution(self, case: Case) -> Graph | list[Array]:
        """Its graph, or its results if they are constant."""
        if not case.inputs and case.op != "Dropout":
            for _, results in case.answers():
                return results
            raise Unsupported("ONNX's own tools fail on its constant operands")
        self.doubtful.append(case)
        if mended(case):
            return self._tried(case, lambda each: self._graph_of(each, mended(each)))
        try:
            graph = self._tried(case, lambda each: by_importer(each.model.graph, each.opset))
        except Exception:
            if found := self._otherwise(case):
                return found
            raise
        self.doubtful.pop()
        return graph

    def _otherwise(self, case: Case) -> Graph | list[Array] | None:
        """ONNX defines many operators by simpler ones, and a slice may be empty."""
        if case.op == "Slice" and all(type(bound) is not Value for bound in case.operands[1:]):
            return next((results for _, results in case.answers() if not results[0].size), None)
        with contextlib.suppress(Exception):
            if all(node.op_type != case.op for node in _defined(case).graph.node):
                return self._tried(case, lambda each: self._graph_of(each, _defined(each)))
        return None

    def _graph_of(self, case: Case, model: Any) -> Graph:
        shapes = {name: type_.shape for name, type_ in case.inputs.items()}
        inner = _Reader(model, self.trying)
        inner.solved = self.solved
        return inner.read(shapes, {}, {})

    def _tried(self, case: Case, read: Callable[[Case], Graph]) -> Graph:
        """The graph that `read` makes of it, if that computes what ONNX says."""
        graph = read(case)
        is_costly = sum(value.size for value in graph.inputs + graph.outputs) > _COSTLY_ELEMENTS
        if not self.trying or (case.op in _PLAIN and is_costly):
            return graph
        in_blocks = any(each.name == "block_size" and each.i for each in case.node.attribute)
        can_shrink = is_costly and case.op in _AT_ANY_SIZE and not in_blocks
        if can_shrink and (small := case.shrunk()).key != case.key:
            self._tried(small, read)
            return graph
        answers = itertools.islice(
            case.answers(), 1 if is_costly and case.op in _BY_PLACE else None
        )
        trials = [case.is_right(evaluate(graph, x), answer) for x, answer in answers]
        if not trials:
            raise Unsupported("ONNX's own tools cannot run it, so its import cannot be checked")
        if not all(trials):
            raise Unsupported("what TVM's importer makes of it differs from ONNX's result")
        return graph


def _defined(case: Case) -> onnx.ModelProto:
    chosen = [(case.node.domain, case.op)]
    return onnx.inliner.inline_selected_functions(case.model, chosen, inline_schema_functions=True)


def _dtype(given: onnx.ValueInfoProto) -> str:
    if not (tensor := given.type.tensor_type).HasField("shape"):
        raise Unsupported(f"the input {given.name} is no tensor of known rank")
    name = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name.replace("object", "string")
    if name not in DTYPES:
        raise Unsupported(f"the input {given.name} has the type {name}, which a graph lacks")
    return name


def _used(graph: onnx.GraphProto) -> set[str]:
    """The names that lead to an output, also from within branches."""
    used = {output.name for output in graph.output}
    for node in reversed(graph.node):
        if used.intersection(node.output):
            used.update(filter(None, node.input), *(_used(each.g) for each in node.attribute))
    return used
