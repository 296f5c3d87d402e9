"""Read an ONNX file. The worker gets the model with inputs in place of its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from relay_gym.compilers.loading.lifting import ask, task, with_weights
from relay_gym.compilers.loading.sources import Loaded, Source, how_to_give
from relay_gym.compilers.runtime.tasks import CompilerError, Limits, Outcome, Task, Verdict
from relay_gym.core.errors import FormatError
from relay_gym.core.storage import PathLike, storage_errors
from relay_gym.graph.ir import DTYPES, Array, Graph
from relay_gym.graph.sizes import DEFAULT_SIZE, checked_dims
from relay_gym.graph.text import UnsupportedConstruct
from relay_gym.graph.text.syntax import MAX_OPERATORS

Shapes = Mapping[str, list[int | str]]

_DAMAGE = (
    *(DecodeError, onnx.checker.ValidationError),
    *(LookupError, RuntimeError, TypeError, ValueError),
)
_UNNAMED = "?"
_MOST_ELEMENTS_SENT = 4096


@dataclass(frozen=True)
class Model(Source):
    """An ONNX model whose last inputs are its weights."""

    content: bytes
    shapes: Shapes
    weights: Mapping[str, Array]
    is_built_at_its_sizes = True

    @property
    def sizes(self) -> dict[str, int]:
        return dict.fromkeys(_symbols(self.shapes), DEFAULT_SIZE) | dict(self.dims)

    def read(self) -> Loaded:
        """Large weights are sent only if a node has to see the values of one."""
        small = {n: x if x.size <= _MOST_ELEMENTS_SENT else None for n, x in self.weights.items()}
        outcome = self._ask("imported", small)
        if outcome.verdict is Verdict.OK and outcome.value is None:
            outcome = self._ask("imported", self.weights)
        guessed = [name for name in self.sizes if name not in self.dims]
        if outcome.verdict is Verdict.OK:
            return Loaded(with_weights(outcome.value, self.weights), self, guessed)
        checked = ask("from_onnx:check", self.limits, model=self.content)
        if checked.verdict is not Verdict.OK:  # It also refuses models that run, so it comes last.
            raise FormatError(f"{self.path} is not a valid ONNX model: {checked.message:.500}")
        if outcome.verdict is not Verdict.UNSUPPORTED and not guessed:
            raise CompilerError(outcome)
        why = f"{outcome.stage}: {outcome.message:.1000}"
        advice = f". Its unknown sizes were {DEFAULT_SIZE}: {how_to_give(guessed)}" * bool(guessed)
        raise UnsupportedConstruct(f"{self.path}, in the {why}{advice}")

    def execution(self, graph: Graph) -> Task:
        given = {value.name for value in graph.parameters}
        others = {name: data for name, data in self.weights.items() if name not in given}
        return task("own_modules:execute_onnx", self.limits, **self._arguments(others))

    def misread(self) -> tuple[str, str] | None:
        found: tuple[str, str] | None = self._ask("misread", self.weights).value
        return found

    def _ask(self, function: str, weights: Mapping[str, Array | None]) -> Outcome:
        return ask(f"from_onnx:{function}", self.limits, **self._arguments(weights))

    def _arguments(self, weights: Mapping[str, Array | None]) -> dict[str, Any]:
        return {
            "model": self.content,
            "shapes": self.shapes,
            "sizes": self.sizes,
            "weights": weights,
        }


def open_model(
    path: PathLike, dims: Mapping[str, int], limits: Limits | None, examples: Mapping[str, Array]
) -> Model:
    """The shapes of `examples` of its inputs bind those sizes that `dims` does not."""
    try:
        with storage_errors("read", path):
            proto = onnx.load(path, format="protobuf", load_external_data=False)
            _load_external_data(proto, Path(path))
        if not proto.graph.output or not proto.opset_import:
            raise FormatError("it has no outputs or no operator set")
        weights = _take_weights(proto)
    except _DAMAGE as error:
        raise FormatError(f"{path} is not a whole ONNX model: {error!s:.500}") from None
    if len(proto.graph.node) > MAX_OPERATORS:
        raise FormatError(f"{path}: a program is limited to {MAX_OPERATORS:,} operators")
    shapes = {given.name: _shape(given, dims) for given in proto.graph.input}
    shown = {
        symbol: size
        for place, (name, shape) in enumerate(shapes.items())
        if (example := examples.get(name, examples.get(f"arr_{place}"))) is not None
        for symbol, size in zip(shape, example.shape, strict=False)
        if isinstance(symbol, str)
    }
    dims = checked_dims(shown | dict(dims), _symbols(shapes))
    return Model(path, dims, limits, proto.SerializeToString(), shapes, weights)


def _load_external_data(proto: onnx.ModelProto, path: Path) -> None:
    """ONNX refuses a link, and a file outside the model's folder.

    Hugging Face's cache links each file into a folder `blobs` further up. Such links are followed.
    """
    folder = path.parent.resolve()
    stores = [folder, path.resolve().parent, *(parent / "blobs" for parent in folder.parents)]
    for tensor in external_data_helper._get_all_tensors(proto):
        if external_data_helper.uses_external_data(tensor):
            home = folder
            for entry in (entry for entry in tensor.external_data if entry.key == "location"):
                link = folder / entry.value
                is_inside = link.parent.resolve().is_relative_to(folder)
                if is_inside and any(map(link.resolve().is_relative_to, stores)):
                    home, entry.value = link.resolve().parent, link.resolve().name
            external_data_helper.load_external_data_for_tensor(tensor, str(home))


def _take_weights(proto: onnx.ModelProto) -> dict[str, Array]:
    """Turn initializers into inputs. Small ones stay, unless the model lets them be given."""
    graph, weights, constants = proto.graph, {}, []
    declared = {given.name: given for given in graph.input}
    for tensor in graph.initializer:
        data, name = onnx.numpy_helper.to_array(tensor), tensor.name
        most = 0 if declared.pop(name, None) else 4096 if data.dtype == "int64" else 16
        if data.dtype.name in DTYPES and data.size > most:
            data.flags.writeable = False
            weights[name] = data
        else:
            constants.append(tensor)
    inputs = [*declared.values(), *(_declared(name, data) for name, data in weights.items())]
    light = onnx.GraphProto(
        name="main", node=graph.node, input=inputs, output=graph.output, initializer=constants
    )
    light.sparse_initializer.extend(graph.sparse_initializer)
    proto.graph.CopyFrom(light)
    proto.ir_version = max(proto.ir_version, 4)  # Before that, each constant was an input too.
    return weights


def _declared(name: str, data: Array) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(data.dtype)
    return onnx.helper.make_tensor_value_info(name, element, data.shape)


def _shape(given: onnx.ValueInfoProto, dims: Mapping[str, int]) -> list[int | str]:
    """A size without a name is named for its input and axis, unless `dims` binds it as "?"."""

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        if dim.dim_param not in ("", _UNNAMED, "None", "-1"):
            return str(dim.dim_param)
        own = f"{given.name}_{axis}"
        return _UNNAMED if _UNNAMED in dims and own not in dims else own

    return [size(axis, dim) for axis, dim in enumerate(given.type.tensor_type.shape.dim)]


def _symbols(shapes: Shapes) -> list[str]:
    return [*{size: None for shape in shapes.values() for size in shape if isinstance(size, str)}]
