"""Tasks about one tiled kernel: compile it, show it, and time some tilings of it."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.tirx import transform

from relay_gym.compilers.backends.plans import Machine
from relay_gym.compilers.backends.relax.worker.kernel_cache import Compiled
from relay_gym.compilers.backends.relax.worker.kernels import target_of
from relay_gym.compilers.backends.relax.worker.tiled.nests import function_of
from relay_gym.compilers.backends.worker.threads import on_threads
from relay_gym.compilers.kernels.panels import argument_sizes
from relay_gym.compilers.kernels.stages import Fused, Tiling
from relay_gym.compilers.runtime.pool import usable_cores
from relay_gym.compilers.runtime.worker.protocol import stage
from relay_gym.compilers.runtime.worker.timing import time_calls
from relay_gym.graph.ir import Array, Shape

_ALIGNED = 16
"""TVM starts a tensor at a multiple of this many elements."""
_MOST_COPIES = 32
_cursor = 0


def call_kernel(op: Any, *operands: Any, shape: Shape, dtype: str, **which: Any) -> Any:
    """The lowering of a tiled kernel's node."""
    return op.call_dps_packed(_symbol(**which), operands, relax.TensorType(shape, dtype))


def compiled(kernel: Fused, tiling: Tiling, machine: Machine, **_: Any) -> Compiled:
    function, symbol = (
        function_of(kernel, tiling, machine),
        _symbol(kernel, tiling, machine),
    )
    return Compiled(function, target_of(machine), symbol, _build)


def build(kernel: Fused, tiling: Tiling, machine: Machine) -> None:
    stage("compile")
    compiled(kernel, tiling, machine).files()


def kernel_text(kernel: Fused, tiling: Tiling, machine: Machine) -> str:
    return str(function_of(kernel, tiling, machine).script())


def time_tilings(
    kernel: Fused, tilings: Sequence[Tiling], machine: Machine, footprint: int, seconds: float
) -> list[float]:
    stage("compile")
    with ThreadPoolExecutor(usable_cores()) as threads:
        functions = list(threads.map(lambda tiling: _in_memory(kernel, tiling, machine), tilings))
    shared: dict[tuple[int, int], Iterator[Any]] = {}
    calls: list[Callable[[], object]] = []
    for function, tiling in zip(functions, tilings, strict=True):
        wanted = list(enumerate(argument_sizes(kernel, tiling)))
        for position, size in set(wanted) - set(shared):
            cold = footprint if kernel.constant[position] else 0
            shared[position, size] = itertools.cycle(_samples(size, kernel.dtypes[position], cold))
        result, *operands = (shared[key] for key in wanted)
        calls.append(functools.partial(next, map(function, *operands, result)))
    stage("run")
    timings = on_threads(machine.threads, lambda: time_calls(calls, seconds))
    return [timing.seconds for timing in timings]


def _symbol(kernel: Fused, tiling: Tiling, machine: Machine) -> str:
    return "tiled_" + hashlib.sha256(repr((kernel, tiling, machine)).encode()).hexdigest()[:24]


def _build(function: Any, target: Any) -> Any:
    """Without checks of the arguments: it sees flat buffers, and `main` checks its own."""
    passes = [
        transform.BindTarget(target.with_host(target)),
        transform.MakePackedAPI(),
        transform.SkipAssert(),
        transform.LowerTVMBuiltin(),
        transform.LowerIntrin(),
    ]
    module = tvm.transform.Sequential(passes)(tvm.IRModule.from_expr(function))
    return tvm.get_global_func("target.build.llvm")(module, target)


@functools.lru_cache(maxsize=64)
def _in_memory(kernel: Fused, tiling: Tiling, machine: Machine) -> Any:
    function = function_of(kernel, tiling, machine).with_attr("global_symbol", "kernel")
    return _build(function, target_of(machine))["kernel"]


def _samples(size: int, dtype: str, footprint: int) -> list[Any]:
    """Tensors to use in turn. Those of a weight are the next parts of a program's footprint.

    A kernel alone would find its weights in the nearest cache, which it never does in a model.
    Integers are zeros, since they may be indices.
    """
    global _cursor
    step = -(-size // _ALIGNED) * _ALIGNED
    if dtype != "float32":
        return [tvm.runtime.tensor(_numbers(size).astype(dtype))]
    if footprint <= 8 * step:
        return [tvm.runtime.tensor(_numbers(size))]
    arena, tensors = _arena(footprint // 4), []
    for _ in range(min(len(arena) // step, _MOST_COPIES)):
        start = _cursor if _cursor + step <= len(arena) else 0
        tensors.append(tvm.runtime.from_dlpack(arena[start : start + size]))
        _cursor = start + step
    return tensors


@functools.lru_cache(maxsize=1)
def _arena(size: int) -> Array:
    numbers = _numbers(size + _ALIGNED)
    return numbers[-numbers.ctypes.data // 4 % _ALIGNED :][:size]


def _numbers(size: int) -> Array:
    """Safe under a root and as a divisor, and never so small that the CPU slows down."""
    return np.resize(np.linspace(0.01, 0.25, 1021, dtype=np.float32), size)
