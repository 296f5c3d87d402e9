"""Relax as a `PlanRunner` and a `KernelScheduler`: it carries out a plan kernel by kernel.

A worker remembers its last few modules, which saves time and changes no result.
"""

from __future__ import annotations

import collections
import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from relay_gym.compilers.backends.plans import Kernel, Machine, Plan, Standalone
from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.passes import PASSES
from relay_gym.compilers.backends.relax.worker.calls import find_calls, legalized, scheduled
from relay_gym.compilers.backends.relax.worker.gaps import declared_gaps
from relay_gym.compilers.backends.relax.worker.guards import guarded
from relay_gym.compilers.backends.relax.worker.kernel_cache import Compiled, cached_folding
from relay_gym.compilers.backends.relax.worker.kernels import build as build
from relay_gym.compilers.backends.relax.worker.kernels import describe, target_of
from relay_gym.compilers.backends.relax.worker.kernels import kernel_text as kernel_text
from relay_gym.compilers.backends.relax.worker.kernels import time_schedules as time_schedules
from relay_gym.compilers.backends.relax.worker.lowering import lower
from relay_gym.compilers.backends.relax.worker.passes import apply_passes
from relay_gym.compilers.backends.relax.worker.stages import nodes
from relay_gym.compilers.backends.relax.worker.stopwatch import Stopwatch
from relay_gym.compilers.backends.relax.worker.tasks import lowerings_of
from relay_gym.compilers.backends.relax.worker.tiled import tasks as tiled
from relay_gym.compilers.backends.worker.threads import exported, on_threads
from relay_gym.compilers.kernels.stages import OPERATOR
from relay_gym.compilers.runtime.worker.protocol import stage
from relay_gym.compilers.runtime.worker.timing import Timing, time_calls
from relay_gym.graph.ir import Array


@dataclass(frozen=True)
class _Source:
    key: str
    program: Program = field(compare=False)
    weights: dict[int, Array] = field(compare=False)
    machine: Machine


class _Lowered(NamedTuple):
    """A module that is ready for the virtual machine, and whose kernels are compiled apart."""

    module: tvm.IRModule
    kernels: dict[Any, Compiled]
    """By the variable or the symbol that calls name."""
    machine: Machine


def effects(source: Any, passes: Sequence[str], candidates: Sequence[str]) -> list[bool | str]:
    def effect(name: str) -> bool | str:
        own = name in _Source(*source).program.passes
        before = (*passes, *(() if own else PASSES[name].before))
        try:
            old, new = (_after(_Source(*source), steps) for steps in (before, (*passes, name)))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        if name == "FuseOps":  # It renames kernels even where it fuses none.
            return len(nodes(new["main"].body, relax.Call)) < len(
                nodes(old["main"].body, relax.Call)
            )
        if not own:  # A user's pass may change only the kernels.
            old, new = old["main"], new["main"]
        return not tvm_ffi.structural_equal(old, new)

    _after(_Source(*source), tuple(passes))
    return [effect(name) for name in candidates]


def kernels(source: Any, plan: Plan) -> list[Kernel]:
    source, plan = _parts(source, plan)
    calls = find_calls(_legalized(source, plan.passes), plan.channels)
    counts = collections.Counter(call.key for call in calls)
    return [
        Kernel(
            key=key,
            name=call.expression.args[0].name_hint,
            source=tvm.ir.save_json(call.function),
            layouts=call.layouts,
            weights=call.weights,
            calls=counts[key],
            **fields,
        )
        for key, call in {call.key: call for call in calls}.items()
        if (fields := describe(call.function, call.layouts, call.weights))
    ]


def text(source: Any, plan: Plan) -> str:
    return str(_scheduled(*_parts(source, plan)).script())


@declared_gaps()
def run(source: Any, plan: Plan, arguments: Sequence[Array], patience: float = 0) -> dict[str, Any]:
    _lowered.cache_clear()  # so that `compiled` counts what this task did
    lowered = _lowered(*_parts(source, plan))
    watch = Stopwatch(patience)
    main = _entry(lowered, watch.defer if patience else Compiled.load)
    calls = nodes(lowered.module["main"].body, relax.Call)
    storage = [call for call in calls if call.op.same_as(tvm.ir.Op.get("relax.vm.alloc_storage"))]
    stage("run")
    tensors = [tvm.runtime.tensor(array) for array in arguments]
    outputs, seconds = on_threads(lowered.machine.threads, lambda: watch.timed(main, *tensors))
    stage("compile")
    return {
        "outputs": [output.numpy() for output in outputs],
        "kernels": sum(getattr(c.op, "global_symbol", c.op) in lowered.kernels for c in calls),
        "cpu_seconds": seconds,
        "memory": sum(int(call.args[0].values[0]) for call in storage),
        "code_size": sum(map(len, _object_files(lowered).values())),
        "compiled": sum(kernel.files().is_new for kernel in lowered.kernels.values()),
    }


def time(
    source: Any, plans: Sequence[Plan], arguments: Sequence[Array], seconds: float
) -> list[Timing]:
    tensors = [tvm.runtime.tensor(array) for array in arguments]
    programs = [_lowered(*_parts(source, plan)) for plan in plans]
    calls = [functools.partial(_entry(lowered), *tensors) for lowered in programs]
    stage("run")
    return on_threads(programs[0].machine.threads, lambda: time_calls(calls, seconds))


def export(
    source: Any, plan: Plan, demands: Sequence[str] = (), others: Sequence[Any] = ()
) -> bytes:
    sources, programs = [], []
    for *program, its_demands in (source, plan, demands), *others:
        source, plan = _parts(*program)
        sources.append(source)
        programs.append((_scheduled(source, plan), its_demands))
    lowered = _compiled(guarded(programs), *sources)
    with tempfile.TemporaryDirectory() as folder:
        objects = []
        for symbol, content in _object_files(lowered).items():
            Path(folder, f"{symbol}.o").write_bytes(content)
            objects.append(tvm.runtime.load_static_library(f"{folder}/{symbol}.o", [symbol]))
        return exported(_link(lowered, objects), source.machine.threads)


def _parts(source: Any, plan: Plan | Standalone) -> tuple[_Source, Plan]:
    if not isinstance(plan, Standalone):
        return _Source(*source), plan
    _after.cache_clear()  # Each such source has weights of its own.
    _legalized.cache_clear()
    return _Source(*plan.source), plan.plan


@functools.lru_cache(maxsize=64)
def _after(source: _Source, passes: tuple[str, ...]) -> tvm.IRModule:
    """The module after some passes. Its weights are constants."""
    if passes:
        module = _after(source, passes[:-1])
        with cached_folding():
            return apply_passes(module, passes[-1:], source.program.passes)
    lowerings = {**lowerings_of(source.program), OPERATOR: tiled.call_kernel}
    module = lower(source.program.graph, lowerings)
    main = module["main"]
    weights = {main.params[index]: relax.const(data) for index, data in source.weights.items()}
    module["main"] = main.bind_params(weights)
    return module


@functools.lru_cache(maxsize=4)
def _legalized(source: _Source, passes: tuple[str, ...]) -> tvm.IRModule:
    module = _after(source, passes)
    stage("compile")
    with tvm.target.Target("llvm"):
        return legalized(module)


def _scheduled(source: _Source, plan: Plan) -> tvm.IRModule:
    module = _legalized(source, plan.passes)
    stage("compile")
    return scheduled(module, plan.channels, dict(plan.schedules))


@functools.lru_cache(maxsize=2)
def _lowered(source: _Source, plan: Plan) -> _Lowered:
    return _compiled(_scheduled(source, plan), source)


def _compiled(module: tvm.IRModule, *sources: _Source) -> _Lowered:
    target = target_of(machine := sources[0].machine)
    compiled = {
        name.name_hint: Compiled(function, target)
        for name, function in module.functions_items()
        if isinstance(function, tirx.PrimFunc)
    }
    with target:
        module = relax.get_pipeline("default")(module)
    found = {module.get_global_var(name): kernel for name, kernel in compiled.items()}
    for name, kernel in found.items():
        module[name] = relax.ExternFunc(kernel.symbol)
    steps = (node for source in sources for node in source.program.graph.nodes)
    calls = {(n.attrs["kernel"], n.attrs["tiling"]): n for n in steps if n.op == OPERATOR}
    found |= {each.symbol: each for each in (tiled.compiled(**n.attrs) for n in calls.values())}
    return _Lowered(module, found, machine)


def _object_files(lowered: _Lowered) -> dict[str, bytes]:
    return {kernel.symbol: kernel.files().object_file for kernel in lowered.kernels.values()}


def _link(lowered: _Lowered, libraries: list[Any]) -> Any:
    stage("compile")
    module = lowered.module.with_attr("external_mods", libraries)
    return relax.build(module, target_of(lowered.machine), relax_pipeline=None)


def _entry(lowered: _Lowered, load: Callable[[Compiled], Any] = Compiled.load) -> Any:
    libraries = list(filter(None, map(load, lowered.kernels.values())))
    return relax.VirtualMachine(_link(lowered, libraries).mod, tvm.cpu())["main"]
