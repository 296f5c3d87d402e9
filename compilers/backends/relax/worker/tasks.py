"""The tasks of the Relax back end. It is a `Checker` and a `RewriteReporter`."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.backends.relax.backend import BACKEND, Program
from relay_gym.compilers.backends.relax.passes import PASSES
from relay_gym.compilers.backends.relax.worker.lowering import lower, type_of
from relay_gym.compilers.backends.worker.targets import checked_target
from relay_gym.compilers.runtime.worker.protocol import stage
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Array, TensorType


def version() -> str:
    return f"apache-tvm {tvm.__version__}"


def infer(program: Program) -> list[TensorType]:
    return [type_of(field) for field in lower_program(program)["main"].ret_ty.fields]


def text(program: Program, passes: Sequence[str]) -> str:
    return str(apply_passes(lower_program(program), passes, program.passes).script())


def rewriting_passes(program: Program, passes: Sequence[str]) -> list[str]:
    """A pass that raises has rewritten nothing."""
    prepared: dict[tuple[str, ...], Any] = {(): lower_program(program)}
    rewriting = []
    for name in passes:
        before = PASSES[name].before if name not in program.passes else ()
        with contextlib.suppress(Exception):
            for length in range(1, len(before) + 1):
                if before[:length] not in prepared:
                    prepared[before[:length]] = _apply(
                        prepared[before[: length - 1]], before[length - 1]
                    )
            old, new = (
                prepared[before]["main"],
                _apply(prepared[before], name, program.passes)["main"],
            )
            if not tvm_ffi.structural_equal(old, new) and _outline(old) != _outline(new):
                rewriting.append(name)
    return rewriting


def _outline(function: relax.Function) -> list[tuple[str, int]]:
    """What each binding calls, and its type. Respelling an attribute leaves this as it is."""
    return [
        (getattr(getattr(b.value, "op", None), "name", ""), tvm_ffi.structural_hash(b.var.ty))
        for block in function.body.blocks
        for b in block.bindings
    ]


def execute(
    program: Program, arguments: Sequence[Array], passes: Sequence[str], target: Mapping[str, Any]
) -> list[Array]:
    module = lower_program(program)
    stage("target")
    machine = checked_target(target)
    with machine:
        module = apply_passes(module, passes, program.passes)
    stage("compile")
    executable = tvm.compile(module, machine)
    if target.get("opt-level") == 0:
        executable = _linked(executable)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    stage("run")
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, arguments))]


def _linked(executable: Any) -> Any:
    """TVM's JIT optimises machine code at every opt-level, and an exported library does not.

    Without a C compiler or room for a file, the JIT does the work after all.
    """
    with contextlib.suppress(OSError, RuntimeError), tempfile.TemporaryDirectory() as folder:
        executable.export_library(f"{folder}/main.so", workspace_dir=folder)
        return tvm.runtime.load_module(f"{folder}/main.so")
    return executable


def warm_up() -> None:
    """Compile once, so that what TVM loads lazily is shared by every worker."""
    builder = GraphBuilder()
    builder.call("nn.relu", builder.input("x", (2,)))
    execute(BACKEND.encode(builder.build()), [np.ones(2, "float32")], (), {"kind": "llvm"})


def lower_program(program: Program) -> tvm.IRModule:
    users = {name: pickle.loads(code) if code else None for name, code in program.lowerings.items()}
    return lower(program.graph, users)


def apply_passes(
    module: tvm.IRModule, passes: Sequence[str], user_passes: Mapping[str, bytes] | None = None
) -> tvm.IRModule:
    """Run passes by name, each with those that it needs before and after it."""
    for name in passes:
        own = user_passes and name in user_passes
        for step in [name] if own else (*PASSES[name].before, name, *PASSES[name].after):
            module = _apply(module, step, user_passes)
    return module


def _apply(
    module: tvm.IRModule, name: str, user_passes: Mapping[str, bytes] | None = None
) -> tvm.IRModule:
    stage(f"pass:{name}")
    if user_passes and name in user_passes:
        return pickle.loads(user_passes[name])(module)
    # Some passes change the module that they are given, so each gets its own.
    return getattr(relax.transform, name)(*PASSES[name].arguments)(module.clone())
