"""What Optimize is measured against, and a stopwatch that lets all of them take turns."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import math
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import optimize_store  # noqa: F401  (it turns telemetry off)
import torch

from relay_gym.compilers.runtime.pool import usable_cores
from relay_gym.compilers.runtime.worker.timing import time_calls, with_threads

THREADS = usable_cores()

Call = Callable[[], Sequence[Any]]
Feed = Mapping[str, np.ndarray]

_REST = 0.1
"""Seconds in which the last runtime's threads stop spinning."""
_TURN = 0.1
_HOPELESS = 2
"""A program that stays so many times slower than two others sits out the later rounds."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4

# Otherwise PyTorch would get new pages from the system for each large result.
ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def side_by_side(calls: Mapping[Any, Call], threads: int, rounds: int = 6) -> dict[Any, float]:
    """The fastest time of each.

    In every other round the caller has a core to itself, since the system sometimes leaves a
    runtime's threads on one core.
    """
    best = dict.fromkeys(calls, math.inf)
    for round_ in range(rounds):
        limit = _HOPELESS * sorted(best.values())[:2][-1] if round_ > 1 else math.inf
        for name in [name for name in calls if best[name] <= limit]:
            time.sleep(_REST * (threads > 1))
            with _own_core() if threads > 1 and round_ % 2 else contextlib.nullcontext():
                (timing,) = time_calls([calls[name]], _TURN * threads)
            best[name] = min(best[name], timing.seconds)
    return best


def by_runtime(times: Mapping[tuple[str, str], float]) -> dict[str, float]:
    """The time of each runtime's fastest variant."""
    return {key[0]: times[key] for key in sorted(times, key=times.__getitem__, reverse=True)}


@contextlib.contextmanager
def _own_core() -> Iterator[None]:
    def place(own: Sequence[int], others: Sequence[int]) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, own if thread == threading.get_native_id() else others)

    cores = sorted(os.sched_getaffinity(0))
    place(cores[:1], cores[1:])
    try:
        yield
    finally:
        place(cores, cores)


def library(content: bytes, arguments: Sequence[np.ndarray]) -> Call:
    """The `main` of what `optimize --out` wrote, with its inputs bound beforehand."""
    import tvm

    with_threads(THREADS, int, int)  # For its settings of TVM's pool.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "library.so").write_bytes(content)
        module = tvm.runtime.load_module(f"{folder}/library.so")
    main = tvm.relax.VirtualMachine(module, tvm.cpu())["main"]
    return functools.partial(main, *map(tvm.runtime.tensor, arguments))


def onnx_runtime(path: Path, feed: Feed, threads: int, dims: Mapping[str, int]) -> Call:
    """With all its optimisations and fixed sizes, and inputs and outputs bound beforehand."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options)
    binding, outputs = session.io_binding(), session.run(None, feed)
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output, x in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(output.name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)
    return lambda: session.run_with_iobinding(binding) or outputs


def openvino(path: Path, feed: Feed, threads: int) -> Call:
    """For latency, and not in bfloat16, which it would take where the CPU has that."""
    sys.modules["openvino.tools.ovc"] = None  # Its converter would report usage over the network.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    has_half = "FP16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    is_half = has_half and any(array.dtype == "float16" for array in feed.values())
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings["INFERENCE_PRECISION_HINT"] = "f16" if is_half else "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    outputs = request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()

    def call() -> Sequence[Any]:
        request.infer(share_outputs=True)
        return outputs

    return call


def eager(module: torch.nn.Module, feed: Feed, threads: int) -> Call:
    torch.set_num_threads(threads)
    inputs = [torch.tensor(array) for array in feed.values()]

    def call() -> Sequence[Any]:
        with torch.inference_mode():
            result = module(*inputs)
        return result if isinstance(result, tuple) else (result,)

    return call


def channels_last(module: torch.nn.Module, feed: Feed, threads: int) -> Call:
    """PyTorch's faster layout for convolutions. The outputs may stay in it."""
    module = torch.nn.utils.convert_conv2d_weight_memory_format(
        copy.deepcopy(module), torch.channels_last
    )
    module = torch.nn.utils.convert_conv3d_weight_memory_format(module, torch.channels_last_3d)
    return eager(module, feed, threads)


def compiled(module: torch.nn.Module, feed: Feed, threads: int) -> Call:
    """With fixed sizes and frozen weights, which it folds and repacks."""
    torch.compiler.reset()
    return eager(torch.compile(module, dynamic=False), feed, threads)


def versions() -> str:
    names = "onnxruntime", "openvino", "torch"
    return ", ".join(f"{name} {metadata.version(name)}" for name in names)
