"""Relay as a `PlanRunner`. Only a plan's passes count: `relay.build` chooses the schedules."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor

from relay_gym.compilers.backends.relay.worker.rewrites import make_runnable
from relay_gym.compilers.backends.relay.worker.tasks import apply_passes, build, read
from relay_gym.compilers.backends.worker.threads import exported, on_threads
from relay_gym.compilers.runtime.worker.protocol import OWN_STAGE, stage
from relay_gym.compilers.runtime.worker.timing import Timing, time_calls

_DEFAULT_LEVEL = 2


def effects(source: Any, passes: Sequence[str], candidates: Sequence[str]) -> list[bool | str]:
    module = _after(source, passes)

    def effect(name: str) -> bool | str:
        try:
            with _target(source):
                return not tvm.ir.structural_equal(
                    module["main"], apply_passes(module, [name])["main"]
                )
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    return [effect(name) for name in candidates]


def text(source: Any, plan: Any) -> str:
    return str(_after(source, plan[0]).astext(show_meta_data=False))


def run(source: Any, plan: Any, arguments: Sequence[Any]) -> dict[str, Any]:
    library, executor = _executor(source, plan, arguments)
    stage("run")
    on_threads(source[3][1], executor.run)
    graph = json.loads(library.get_graph_json())
    calls = [node["attrs"]["func_name"] for node in graph["nodes"] if node["op"] == "tvm_op"]
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "kernels.o")
        if library.get_lib().type_key == "llvm":
            library.get_lib().save(str(code))
        code_size = code.stat().st_size if code.exists() else 0
    return {
        "outputs": [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())],
        "kernels": len(calls) - calls.count("__nop"),
        "memory": _planned_memory(graph),
        "code_size": code_size,
        "compiled": len(set(calls) - {"__nop"}),
    }


def time(
    source: Any,
    plans: Sequence[Any],
    arguments: Sequence[Any],
    seconds: float,
    level: int = _DEFAULT_LEVEL,
) -> list[Timing]:
    """`level` is the opt level of `relay.build`."""
    calls = [_executor(source, plan, arguments, level)[1].run for plan in plans]
    stage("run")
    return on_threads(source[3][1], lambda: time_calls(calls, seconds))


def export(source: Any, plan: Any) -> bytes:
    return exported(build(_after(source, plan[0]), _target(source)), source[3][1])


def _target(source: Any) -> Any:
    return tvm.target.Target(json.loads(source[3][0]))


def _after(source: Any, passes: Sequence[str]) -> Any:
    """The module after some passes. Its weights are constants."""
    _, program, weights, _ = source
    module = read(program)
    stage(OWN_STAGE)
    main = make_runnable(module)["main"]
    constants = {main.params[index]: relay.const(data) for index, data in weights.items()}
    arguments = [argument for argument in main.params if argument not in constants]
    bound = relay.Function(arguments, relay.bind(main.body, constants))
    with _target(source):
        return apply_passes(relay.transform.InferType()(tvm.IRModule.from_expr(bound)), passes)


def _executor(
    source: Any, plan: Any, arguments: Sequence[Any], level: int = _DEFAULT_LEVEL
) -> tuple[Any, Any]:
    library = build(_after(source, plan[0]), _target(source), level)
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    for index, argument in enumerate(arguments):
        executor.get_input(index).copyfrom(argument)
    return library, executor


def _planned_memory(graph: dict[str, Any]) -> int:
    """The bytes of the storage that kernels write: each is as large as its largest tensor."""
    storage, shapes, dtypes = (graph["attrs"][key][1] for key in ("storage_id", "shape", "dltype"))
    given = {storage[graph["node_row_ptr"][node]] for node in graph["arg_nodes"]}
    sizes: dict[int, int] = {}
    for index, place in enumerate(storage):
        size = math.prod(shapes[index]) * np.dtype(dtypes[index]).itemsize
        sizes[place] = max(size, sizes.get(place, 0))
    return sum(size for place, size in sizes.items() if place not in given)
