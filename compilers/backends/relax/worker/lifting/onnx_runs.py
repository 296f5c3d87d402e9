"""Tasks that hand an ONNX model to ONNX's own tools, or to TVM as its users do."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from relay_gym.compilers.runtime.worker.protocol import stage
from relay_gym.graph.ir import Array


def check(model: bytes) -> None:
    stage("infer")
    onnx.checker.check_model(model, full_check=True)


def inlined(model: bytes) -> bytes:
    """The model without its own functions, which TVM's importer does not read."""
    stage("infer")
    proto = onnx.inliner.inline_local_functions(onnx.load_from_string(model))
    return bytes(proto.SerializeToString())


def run_in_tvm(model: bytes, arguments: Mapping[str, Array]) -> list[Array]:
    """The outputs from TVM's importer and default build, with nothing of ours in between."""
    stage("run")
    shapes = {name: list(data.shape) for name, data in arguments.items()}
    module = onnx_frontend.from_onnx(onnx.load_from_string(model), shapes)
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    return _arrays(main(*map(tvm.runtime.tensor, arguments.values())))


def run_in_onnx_runtime(model: bytes, arguments: Mapping[str, Array]) -> list[Array]:
    stage("run")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return _arrays(session.run(None, dict(arguments)))


def run_in_onnx_reference(model: bytes, arguments: Mapping[str, Array]) -> list[Array]:
    stage("run")
    from onnx.reference import ReferenceEvaluator

    return _arrays(ReferenceEvaluator(onnx.load_from_string(model)).run(None, dict(arguments)))


def _arrays(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, list | tvm.ir.Array):
        return [array for item in result for array in _arrays(item)]
    return [np.asarray(result)]
