"""A program or a model as each runtime takes it: its files, and its calls."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import optimize_peers as runtimes
import torch
from optimize_programs import Program
from optimize_store import FORMAT, STORE, TOLERANCES, distance
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import relay_gym
from relay_gym.core.storage import write_record
from relay_gym.graph.inputs import read_inputs, write_inputs

_PARTS_OF_FUSED = {"Softmax", "InstanceNormalization"}
"""Operator set 23 has attention and group norms whole, which a runtime may run faster."""
_OWN_QUANTISER = 0.5
"""The tolerance for PyTorch in int8, where it has rounded the weights in its own way."""


@dataclasses.dataclass
class Case:
    name: str
    module: torch.nn.Module
    inputs: Mapping[str, torch.Tensor]
    threads: int
    precision: str = "float32"
    published: Path | None = None
    """An ONNX file to take in place of our own export."""
    dims: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, make: Callable[[], Program]) -> Case:
        torch.manual_seed(0)
        program = make()
        inputs = {f"x_{index}": x for index, x in enumerate(program.inputs)}
        return cls(name, program, inputs, 1, program.precision)

    @property
    def folder(self) -> Path:
        return STORE / self.name

    @property
    def source(self) -> Path:
        """What `relay-gym optimize` gets: a traced program, or the peers' ONNX file."""
        is_traced = isinstance(self.module, Program) and "int8" not in self.precision
        return self.folder / ("program.relay" if is_traced else "model.onnx")

    @functools.cached_property
    def feed(self) -> dict[str, np.ndarray]:
        return {name: x.contiguous().numpy() for name, x in self.inputs.items()}

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        """PyTorch's outputs, or in int8 those of ONNX Runtime."""
        return list(read_inputs(self.folder / "outputs.npz").values())

    def save(self) -> None:
        """Write the files, unless they are there."""
        if (self.folder / "case.json").exists():
            return
        path, inputs = self.folder / "model.onnx", tuple(self.inputs.values())
        write_inputs(self.folder / "inputs.npz", self.feed)
        if self.published:
            shutil.copy(self.published, path)
        else:
            self._export(path, opset_version=20, dynamo=False)
        if "int8" in self.precision:
            if not self.published:
                self._quantise(path)
            outputs = runtimes.onnx_runtime(path, self.feed, 1, self.dims)()
        else:
            outputs = [x.numpy() for x in runtimes.eager(self.module, self.feed, 1)()]
            if _PARTS_OF_FUSED & {node.op_type for node in onnx.load(path).graph.node}:
                self._export(path.with_stem("fused"), opset_version=23, external_data=False)
        if self.source != path:
            relay_gym.save(relay_gym.trace(self.module, *inputs), self.source)
        write_inputs(self.folder / "outputs.npz", {str(i): x for i, x in enumerate(outputs)})
        fields = {"source": self.source.name, "dims": self.dims, "threads": self.threads}
        write_record(self.folder / "case.json", FORMAT, 1, fields | {"precision": self.precision})

    def peers(self, compiling: bool = True) -> dict[tuple[str, str], runtimes.Call]:
        """By runtime and variant, those that run and give the expected outputs."""
        calls = {}
        for key, make in list(self._makers())[: None if compiling else -1]:
            is_own = "int8" in self.precision and "torch" in key[0].lower()
            try:
                with warnings.catch_warnings(action="ignore"):
                    error = distance((call := make())(), self.expected)
                if not error <= (_OWN_QUANTISER if is_own else TOLERANCES[self.precision]):
                    raise ValueError(f"its outputs are off by {error:.2g}")
                calls[key] = call
            except Exception as failure:
                print(f"{self.name}: {key} is left out: {failure!s:.300}", file=sys.stderr)
        return calls

    def _makers(self) -> Iterator[tuple[tuple[str, str], Callable[[], runtimes.Call]]]:
        given, bound = (self.feed, self.threads), functools.partial
        for path in sorted(self.folder.glob("*.onnx")):
            yield ("ONNX Runtime", path.stem), bound(runtimes.onnx_runtime, path, *given, self.dims)
            yield ("OpenVINO", path.stem), bound(runtimes.openvino, path, *given)
        module = self._quantised() if "int8" in self.precision else self.module
        yield ("PyTorch", "plain"), bound(runtimes.eager, module, *given)
        if any(weight.ndim > 3 for weight in module.parameters()):
            yield ("PyTorch", "channels last"), bound(runtimes.channels_last, module, *given)
        yield ("torch.compile", "frozen"), bound(runtimes.compiled, module, *given)

    def _export(self, path: Path, **options: object) -> None:
        inputs, names = tuple(self.inputs.values()), list(self.inputs)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                self.module, inputs, path, input_names=names, verbose=False, **options
            )

    def _quantise(self, path: Path) -> None:
        """Weights get 7 bits, since without VNNI the runtimes' sums of two products saturate."""
        from onnxruntime import quantization as tools

        class Reader(tools.CalibrationDataReader):
            get_next = functools.partial(next, iter([self.feed]), None)

        options = {"per_channel": True, "reduce_range": True, "weight_type": tools.QuantType.QInt8}
        with contextlib.redirect_stdout(sys.stderr):
            if self.precision == "dynamic int8":
                tools.quantize_dynamic(path, path, **options)
            else:
                options["activation_type"] = tools.QuantType.QUInt8
                tools.quantize_static(path, path, Reader(), **options)

    def _quantised(self) -> torch.nn.Module:
        inputs = tuple(self.inputs.values())
        with warnings.catch_warnings(action="ignore"):
            if self.precision == "dynamic int8":
                how = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
                return quantization.quantize_dynamic(self.module, how)
            (layers,) = copy.deepcopy(self.module).children()
            how = quantization.get_default_qconfig_mapping("x86")
            observed = quantize_fx.prepare_fx(layers, how, inputs)
            observed(*inputs)
            return quantize_fx.convert_fx(observed)
