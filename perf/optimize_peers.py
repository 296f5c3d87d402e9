"""What Optimize is measured against, and a stopwatch that lets all of them take turns."""

from __future__ import annotations

import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from relay_gym.compilers.runtime.pool import usable_cores
from relay_gym.compilers.runtime.worker.timing import time_calls, with_threads
from relay_gym.core.storage import cache_dir, write_file

THREADS = usable_cores()
MODELS = "resnet18", "mobilenet-v2", "bert-layer", "vit-block"
MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"

Call = Callable[[], Sequence[Any]]
Starter = Callable[[], Call]
"""Starts a runtime's threads, and gives a function that runs the program."""

_REST = 0.1
"""Seconds in which the last runtime's threads stop spinning."""


def side_by_side(programs: Mapping[str, Starter], rounds: int = 6) -> dict[str, float]:
    """The fastest time of each.

    Each runs with its threads pinned as TVM's are, and in every other round where the system puts
    them. The system sometimes leaves them on one core.
    """
    best = dict.fromkeys(programs, math.inf)
    for round_ in range(rounds):
        for name, start in programs.items():
            best[name] = min(best[name], _turn(start, pinned=round_ % 2 == 0))
    return best


def _turn(start: Starter, pinned: bool) -> float:
    start = functools.cache(start)

    def timed() -> float:
        return min(time_calls([start()], 0.1)[0].seconds for _ in range(6))

    time.sleep(_REST)
    if pinned:
        return with_threads(THREADS, lambda: start()(), timed)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(timed).result()


def library(content: bytes, arguments: Sequence[np.ndarray]) -> Starter:
    """As a user runs what `optimize --out` wrote."""
    import tvm

    write_file(path := cache_dir() / f"perf-{hash(content):x}.so", content)
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())
    return lambda: functools.partial(machine["main"], *map(tvm.runtime.tensor, arguments))


def onnx_runtime(path: Path, feed: Mapping[str, np.ndarray], profile: bool = False) -> Starter:
    """With all its optimisations and fixed sizes, and inputs and outputs bound beforehand."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()

    def start() -> Call:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_profiling = THREADS, profile
        options.profile_file_prefix = str(cache_dir() / "profile")
        for name, size in sizes_of(feed).items():
            options.add_free_dimension_override_by_name(name, size)
        session = onnxruntime.InferenceSession(path, options)
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for output in session.get_outputs():
            binding.bind_output(output.name)
        return functools.partial(session.run_with_iobinding, binding)

    return start


def openvino(path: Path, feed: Mapping[str, np.ndarray]) -> Starter:
    """For latency, and in float32: left alone it takes bfloat16 where the CPU has that."""
    sys.modules["openvino.tools.ovc"] = None  # Its converter would report usage over the network.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": THREADS})
    request = compiled.create_infer_request()
    return lambda: functools.partial(request.infer, feed, share_inputs=True, share_outputs=True)


def versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("onnxruntime", "openvino"))


def sizes_of(feed: Mapping[str, np.ndarray]) -> dict[str, int]:
    """MiniLM's named dimensions."""
    shape = feed["input_ids"].shape if "input_ids" in feed else ()
    return dict(zip(("batch_size", "sequence_length"), shape, strict=False))


def exported(name: str) -> tuple[Path, dict[str, np.ndarray]]:
    """An ONNX file of a built-in model, or MiniLM's, and inputs for it."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return Path(hf_hub_download(*MINILM)), feed
    import torch

    from relay_gym.benchmarks.suites import models

    module, (example,) = models.build(name)
    torch.backends.mha.set_fastpath_enabled(False)  # ONNX has no such operator.
    with warnings.catch_warnings(action="ignore"):
        path = cache_dir() / f"{name}.onnx"
        torch.onnx.export(module, (example,), path, dynamo=False, input_names=["x"])
    return path, {"x": example.numpy()}
