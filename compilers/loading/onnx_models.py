"""Read an ONNX file. TVM's importer gets the model with inputs in place of its weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import onnx
from google.protobuf.message import DecodeError

from relay_gym.compilers.loading.lifting import ask, with_weights
from relay_gym.compilers.runtime.tasks import Limits, Outcome, Verdict
from relay_gym.core.errors import FormatError
from relay_gym.core.storage import PathLike, storage_errors
from relay_gym.graph.ir import DTYPES, Array, Graph
from relay_gym.graph.sizes import DEFAULT_SIZE, checked_dims
from relay_gym.graph.text import UnsupportedConstruct

_DAMAGE = (
    *(DecodeError, onnx.checker.ValidationError),
    *(LookupError, RuntimeError, TypeError, ValueError),
)
_MOST_BYTES_OF_CONSTANTS = 1 << 30  # A protobuf holds under 2 GB.


@dataclass(frozen=True)
class Model:
    """An ONNX model whose last inputs are its weights."""

    name: str
    proto: onnx.ModelProto
    weights: Mapping[str, Array]

    def imported(
        self, dims: Mapping[str, int] | None = None, limits: Limits | None = None
    ) -> tuple[Graph, Model]:
        """What TVM's importer makes of it, and the form of the model that the importer took.

        Where the importer has to see the values of a weight, the weights become constants.
        """
        outcome = self._import(dims, limits)
        if outcome.verdict is Verdict.OK:
            return with_weights(outcome.value, self.weights), self
        checked = ask("onnx_runs:check", limits, model=self.proto.SerializeToString())
        if checked.verdict is not Verdict.OK:  # It also refuses models that run, so it comes last.
            raise FormatError(f"{self.name} is not a valid ONNX model: {checked.message:.500}")
        if 0 < sum(data.nbytes for data in self.weights.values()) < _MOST_BYTES_OF_CONSTANTS:
            return self._with_constants().imported(dims, limits)
        if outcome.verdict is Verdict.UNSUPPORTED:
            raise UnsupportedConstruct(f"{self.name}: {outcome.message:.1000}")
        return outcome.unwrap(), self

    def sizes_of(self, inputs: Mapping[str, Array]) -> dict[str, int]:
        """The unknown sizes that follow from data for some inputs."""
        return {
            symbol: size
            for name, shape in self._shapes().items()
            if name in inputs
            for symbol, size in zip(shape, inputs[name].shape, strict=False)
            if isinstance(symbol, str)
        }

    def exposed(self) -> tuple[Model, list[onnx.NodeProto]]:
        """The model that returns the first result of every node, and those nodes."""
        graph = self.proto.graph
        nodes = [node for node in graph.node if node.output and node.output[0]]
        outputs = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
        proto = _remade(self.proto, graph.input, outputs, graph.initializer)
        return replace(self, proto=proto), nodes

    def _with_constants(self) -> Model:
        graph = self.proto.graph
        inputs = [given for given in graph.input if given.name not in self.weights]
        constants = [onnx.numpy_helper.from_array(data, n) for n, data in self.weights.items()]
        proto = _remade(self.proto, inputs, graph.output, [*graph.initializer, *constants])
        return Model(self.name, proto, {})

    def _import(self, dims: Mapping[str, int] | None, limits: Limits | None) -> Outcome:
        shapes = self._shapes()
        names = {size: None for shape in shapes.values() for size in shape if isinstance(size, str)}
        return ask(
            "from_onnx:imported",
            limits,
            model=self.proto.SerializeToString(),
            shapes=shapes,
            weights=set(self.weights),
            sizes=dict.fromkeys(names, DEFAULT_SIZE) | checked_dims(dims, names),
        )

    def _shapes(self) -> dict[str, list[int | str]]:
        """Of each input and weight."""
        constants = {tensor.name for tensor in self.proto.graph.initializer}
        shapes = {}
        for given in self.proto.graph.input:
            tensor = given.type.tensor_type
            if given.name in constants:
                continue
            if not tensor.HasField("shape"):
                raise UnsupportedConstruct(
                    f"{self.name}: the input {given.name} is no tensor of known rank"
                )
            if (dtype := _dtype(tensor.elem_type)) not in DTYPES:
                raise UnsupportedConstruct(
                    f"{self.name}: the input {given.name} has the type {dtype}, which a graph lacks"
                )
            shapes[given.name] = [_size(dim) for dim in tensor.shape.dim]
        return shapes


def read_model(path: PathLike, limits: Limits | None = None) -> Model:
    """The model in a file. ONNX itself refuses external data outside the file's folder."""
    try:
        with storage_errors("read", path):
            proto = onnx.load(path, format="protobuf")
        if not proto.graph.output or not proto.opset_import:
            raise FormatError("it has no outputs or no operator set")
        light, weights = _without_weights(proto)
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole ONNX model: {error!s:.500}") from None
    if proto.graph.sparse_initializer:
        raise UnsupportedConstruct(f"{path}: TVM's importer does not read sparse weights")
    if light.functions:
        outcome = ask("onnx_runs:inlined", limits, model=light.SerializeToString())
        if outcome.verdict is not Verdict.OK:
            raise FormatError(f"the functions of {path} cannot be inlined: {outcome.message:.500}")
        light = onnx.load_from_string(outcome.value)
    return Model(str(path), light, weights)


def _without_weights(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Array]]:
    graph, weights, constants, declared = proto.graph, {}, [], []
    for tensor in graph.initializer:
        if _is_weight(data := onnx.numpy_helper.to_array(tensor)):
            data.flags.writeable = False
            weights[tensor.name] = data
            declared.append(
                onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, data.shape)
            )
        else:
            constants.append(tensor)
    inputs = [given for given in graph.input if given.name not in weights]
    return _remade(proto, inputs + declared, graph.output, constants), weights


def _remade(
    proto: onnx.ModelProto,
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[onnx.ValueInfoProto],
    constants: Iterable[onnx.TensorProto],
) -> onnx.ModelProto:
    graph = onnx.GraphProto(
        name="main", node=proto.graph.node, input=inputs, output=outputs, initializer=constants
    )
    ir_version = max(proto.ir_version, 4)  # Before that, each constant had to be an input too.
    return onnx.ModelProto(
        graph=graph,
        ir_version=ir_version,
        opset_import=proto.opset_import,
        functions=proto.functions,
    )


def _is_weight(data: Array) -> bool:
    """The importer must see shapes, axes and scales, so small tensors stay constants."""
    return data.dtype.name in DTYPES and data.size > (4096 if data.dtype == "int64" else 16)


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    """A number, or the name of an unknown size."""
    known = dim.HasField("dim_value") and dim.dim_value >= 0
    return dim.dim_value if known else str(dim.dim_param or "?")


def _dtype(element_type: int) -> str:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        return f"number {element_type}"
    name = onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    return "string" if name == "object" else name
