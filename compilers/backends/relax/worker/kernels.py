"""Tasks about one kernel: what it looks like, and how fast some schedules of it are."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir
from tvm.target import codegen

from relay_gym.compilers.backends.plans import Access, Kernel, Layout, Machine, Schedule
from relay_gym.compilers.backends.relax.worker import stages
from relay_gym.compilers.backends.relax.worker.kernel_cache import Compiled
from relay_gym.compilers.backends.relax.worker.loops import apply_schedule
from relay_gym.compilers.backends.worker.targets import host_target, missing_features
from relay_gym.compilers.backends.worker.threads import on_threads
from relay_gym.compilers.runtime.worker.protocol import Unsupported, stage
from relay_gym.compilers.runtime.worker.timing import time_calls
from relay_gym.graph.ir import FLOATS, Array


def find_machine(target: Mapping[str, Any] | None, threads: int) -> Machine:
    """What a target offers. None stands for the CPU that this runs on."""
    stage("target")
    config = dict(target or host_target())
    if not config.get("mtriple", codegen.llvm_get_system_triple()).startswith("x86"):
        return Machine(json.dumps(config), threads, 16, 32)
    has = functools.partial(codegen.target_has_features, target=tvm.target.Target(config))
    size = 64 if has("avx512f") else 32 if has("avx") else 16
    has_vnni = has("avx512vnni" if size == 64 else "avxvnni")
    has_vnni &= codegen.llvm_version_major() >= 22  # Before that, its operands had other types.
    return Machine(json.dumps(config), threads, size, 32 if size == 64 else 16, has_vnni)


@functools.cache
def target_of(machine: Machine) -> Any:
    """Whatever is compiled for a plan also runs, and must not end in an illegal instruction."""
    config = json.loads(machine.target)
    if missing := missing_features(config):
        raise Unsupported(f"this CPU lacks {', '.join(missing)}, which the target needs")
    return tvm.target.Target(config)


def describe(
    function: Any, layouts: Sequence[Layout | None], weights: Sequence[bool]
) -> dict[str, Any] | None:
    """The fields of `Kernel` that come from its loops, or None if it has none to schedule."""
    if not isinstance(function.body, s_tir.SBlockRealize):
        return None
    sch, arguments = stages.open_function(function), list(function.params)
    stages.inline_chains(sch)
    if not (found := stages.read_stages(sch)):
        return None
    main = stages.main_stage(found)
    feeders = stages.feeders(sch, main, found)
    known = {buffer: layout for buffer, layout in zip(arguments, layouts, strict=True) if layout}
    known = stages.inherited_layouts(found, known, arguments)
    sources: dict[Any, Any] = {feeder.target: "stage" for feeder in feeders}
    sources |= {
        buffer: "weight" for buffer, is_one in zip(arguments, weights, strict=True) if is_one
    }

    def access(region: Any, layout: Layout | None) -> Access:
        indices = [axis.min for axis in region.region]
        return Access(
            source=sources.get(region.source, "tensor"),
            size=math.prod(_shape(region.source)),
            loops=tuple(sorted({loop for index in indices for loop in main.loops_in(index)})),
            whole=main.packable(region),
            contiguous=main.contiguous(region, layout),
            block=layout.block if layout else 0,
        )

    last = found[-1].target  # What the main stage makes is stored as the kernel's result is.
    stored = last if _shape(last) == _shape(main.target) else main.target
    return {
        "loops": main.loops,
        "reads": tuple(access(region, known.get(region.source)) for region in main.block.reads),
        "write": access(main.block.writes[0], known.get(stored)),
        "padded": any(map(stages.tests_bounds, feeders)),
        "stages": len(found),
        "itemsize": np.dtype(str(main.target.dtype)).itemsize,
        "operations": max(round(s_tir.analysis.estimate_tir_flops(function.body)), main.size),
        "bytes": sum(math.prod(_shape(b)) * np.dtype(str(b.dtype)).itemsize for b in arguments),
    }


def kernel_text(kernel: Kernel, schedule: Schedule | None) -> str:
    stage("compile")
    return str(_scheduled(kernel, schedule)[0].script())


def build(kernel: Kernel, schedule: Schedule | None, machine: Machine) -> None:
    """Fill the cache, so that timing need not compile while it has the machine to itself."""
    stage("compile")
    Compiled(_scheduled(kernel, schedule)[0], target_of(machine)).files()


def time_schedules(
    kernel: Kernel, schedules: Sequence[Schedule | None], machine: Machine, seconds: float
) -> list[float]:
    """The time of each schedule. It is infinite for one whose results differ from the first's."""
    stage("compile")
    rng = np.random.default_rng(0)
    arrays = [_sample(rng, buffer) for buffer in tvm.ir.load_json(kernel.source).params]
    tensors: dict[tuple[int, Layout | None], Any] = {}
    calls = []
    for schedule in schedules:
        function, layouts = _scheduled(kernel, schedule)
        compiled = Compiled(function, target_of(machine))
        for index, layout in set(enumerate(layouts)) - set(tensors):
            array = layout.pack(arrays[index]) if layout else arrays[index]
            tensors[index, layout] = tvm.runtime.tensor(array)
        operands = [tensors[key] for key in enumerate(layouts)]
        calls.append(functools.partial(compiled.load()[compiled.symbol], *operands))

    def run() -> list[float]:
        results = [_result_of(call) for call in calls]
        timings = time_calls(calls, seconds)
        return [
            timing.seconds if _agree(result, results[0]) else math.inf
            for timing, result in zip(timings, results, strict=True)
        ]

    stage("run")
    return on_threads(machine.threads, run)


def _result_of(call: functools.partial[Any]) -> Array:
    """The last argument after a call. It is put back, so that no call finds an answer there."""
    before = call.args[-1].numpy()
    call()
    result: Array = call.args[-1].numpy()
    call.args[-1].copyfrom(before)
    return result


def _agree(result: Array, expected: Array) -> bool:
    """A coarse test, which keeps a search from following a broken schedule."""
    share = 0.05 if expected.dtype == "float16" else 0.002
    result, expected = result.astype(float), expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(result, expected, rtol=0, atol=share * scale, equal_nan=True))


def _sample(rng: np.random.Generator, buffer: Any) -> Array:
    """Data that is safe under a root, as a divisor and as an index."""
    dtype = str(buffer.dtype)
    if dtype not in FLOATS:
        return np.ones(_shape(buffer), dtype)
    return np.asarray(rng.random(_shape(buffer), np.float32) * 0.25 + 0.01, dtype)


def _shape(buffer: Any) -> list[int]:
    return [int(extent) for extent in buffer.shape]


def _scheduled(kernel: Kernel, schedule: Schedule | None) -> tuple[Any, tuple[Layout | None, ...]]:
    return apply_schedule(tvm.ir.load_json(kernel.source), kernel.layouts, kernel.weights, schedule)
