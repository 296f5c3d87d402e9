"""Time one graph under many layouts. They are compiled together, so that they share kernels."""

from __future__ import annotations

import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.worker.kernel_cache import Compiled
from relay_gym.compilers.backends.relax.worker.lowering import lower
from relay_gym.compilers.backends.relax.worker.stages import attempt, open_function, read_stages
from relay_gym.compilers.backends.relax.worker.tasks import lower_program
from relay_gym.compilers.runtime.worker.protocol import stage
from relay_gym.compilers.runtime.worker.timing import time_calls
from relay_gym.graph.ir import Array, Graph, Shape

_ROUNDS = 2
_LANES = 16


def time_variants(
    variants: Sequence[tuple[Program, Sequence[tuple[str, Shape]]]],
    arrays: Mapping[str, Array],
    target: Mapping[str, Any],
    seconds: float,
) -> list[list[float]]:
    """The seconds of a run of each variant, for each of two rounds.

    A variant is a program and, for each argument, a name in `arrays` and how to transpose it.
    """
    names = [f"variant{number}" for number in range(len(variants))]
    functions = {
        name: lower_program(program)["main"].with_attr("global_symbol", name)
        for name, (program, _) in zip(names, variants, strict=True)
    }
    stage("compile")
    module = relax.transform.DecomposeOpsForInference()(tvm.IRModule(functions))
    module = relax.transform.LegalizeOps()(module)
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[name] = _along_memory(function)
    machine = relax.VirtualMachine(tvm.compile(module, tvm.target.Target(dict(target))), tvm.cpu())

    @functools.cache
    def tensor(name: str, order: Shape) -> Any:
        return tvm.runtime.tensor(np.array(arrays[name].transpose(order), order="C"))

    stage("run")
    calls = [
        functools.partial(machine[name], *(tensor(*source) for source in sources))
        for name, (_, sources) in zip(names, variants, strict=True)
    ]
    # All runs on this thread, whose own clock stands still while other programs have the core.
    rounds = [time_calls(calls, seconds, clock=time.thread_time) for _ in range(_ROUNDS)]
    return [[timing.seconds for timing in timings] for timings in rounds]


def time_sequences(
    kernels: Sequence[Graph],
    arrays: Sequence[Array],
    sequences: Sequence[Sequence[tuple[int, Sequence[int]]]],
    target: Mapping[str, Any],
    passes: int,
) -> tuple[Array, list[Array]]:
    """A row (sequence, seconds) for each whole run in its turn, and what each sequence computed.

    A step of a sequence is one of the one-operator `kernels`, and the `arrays` that it takes, the
    result last. Compiling a whole graph would take a thousand times as long as running it, so
    each kernel is compiled once and the program for TVM's virtual machine is written here.
    """
    stage("compile")
    symbols = [_registered(kernel, json.dumps(dict(target))) for kernel in kernels]
    tensors = [tvm.runtime.tensor(array) for array in arrays]
    program = relax.ExecBuilder()
    for number, steps in enumerate(sequences):
        with program.function(f"variant{number}", len(tensors)):
            registers = list(map(program.r, range(len(tensors))))
            for kernel, operands in steps:
                program.emit_call(symbols[kernel], [registers[each] for each in operands])
            program.emit_ret(registers[steps[-1][1][-1]])
    machine = relax.VirtualMachine(program.get(), tvm.cpu())
    calls = []
    for number in range(len(sequences)):
        machine.save_function(f"variant{number}", f"bound{number}", *tensors)
        calls.append(machine[f"bound{number}"])
    stage("run")
    results = [call().numpy() for call in calls]
    rng = np.random.default_rng(0)
    turns = np.concatenate([rng.permutation(len(calls)) for _ in range(passes)]).tolist()
    # The first of two runs often finds the caches filled by something else.
    runs = [(number, min(_seconds(calls[number]), _seconds(calls[number]))) for number in turns]
    return np.array(runs), results


def _seconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    call()
    return time.thread_time() - start


@functools.cache
def _registered(kernel: Graph, target: str) -> str:
    """Compile a graph of one operator, and return the name by which a program calls it."""
    module = relax.transform.LegalizeOps()(lower(kernel, {}))
    [function] = (f for _, f in module.functions_items() if isinstance(f, tirx.PrimFunc))
    compiled = Compiled(_along_memory(function), tvm.target.Target(json.loads(target)))
    tvm.register_global_func(compiled.symbol, compiled.load()[compiled.symbol], override=True)
    return compiled.symbol


def _along_memory(function: Any) -> Any:
    """Vectorise each sum along its result's innermost axis.

    Unscheduled, a sum waits for each addition before the next, and all layouts take the same time.
    """
    schedule = open_function(function)
    for block in read_stages(schedule):
        handles = schedule.get_loops(block.handle)
        kept = [h for h, loop in zip(handles, block.loops, strict=True) if not loop.reduces]
        summed = [h for h, loop in zip(handles, block.loops, strict=True) if loop.reduces]
        if kept and summed:
            extent = int(schedule.get(kept[-1]).extent)
            lanes = max(n for n in range(1, _LANES + 1) if extent % n == 0)
            with attempt():
                outer, inner = schedule.split(kept[-1], [None, lanes])
                schedule.reorder(*kept[:-1], outer, *summed, inner)
                schedule.vectorize(inner)
                schedule.decompose_reduction(block.handle, summed[0])
    return schedule.mod["main"]
