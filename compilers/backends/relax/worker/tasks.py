"""The tasks of the Relax back end. It is a `Checker`, a `RewriteReporter` and a `PassProber`."""

from __future__ import annotations

import contextlib
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.backends.relax.backend import BACKEND, Program
from relay_gym.compilers.backends.relax.recipes import recipe
from relay_gym.compilers.backends.relax.worker.gaps import declared_gaps
from relay_gym.compilers.backends.relax.worker.lowering import UserLowerings, lower, type_of
from relay_gym.compilers.backends.relax.worker.passes import apply_passes, before_and_after, outline
from relay_gym.compilers.backends.relax.worker.symbolic import lower_symbolic
from relay_gym.compilers.backends.worker.targets import checked_target, nothing_ran, runs_here
from relay_gym.compilers.runtime.worker.protocol import Unsupported, stage
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Array, TensorType


def version() -> str:
    return f"apache-tvm {tvm.__version__}"


def infer(program: Program) -> list[TensorType]:
    return [type_of(field) for field in lower_program(program)["main"].ret_ty.fields]


def text(program: Program, passes: Sequence[str]) -> str:
    module = apply_passes(lower_program(program), passes, program.passes, _stand_ins(program))
    return str(module.script())


def rewriting_passes(program: Program, passes: Sequence[str]) -> list[str]:
    """A pass that raises has rewritten nothing."""
    return [name for name, answer in _answers(program, passes) if answer is True]


def probe(program: Program, passes: Sequence[str]) -> dict[str, bool | str]:
    with tvm.target.Target("llvm"):  # Some passes ask what they compile for.
        return dict(_answers(program, passes))


def _answers(program: Program, passes: Sequence[str]) -> Iterator[tuple[str, bool | str]]:
    module, weights = lower_program(program), _stand_ins(program)
    prepared: dict[tuple[str, ...], tvm.IRModule] = {}
    for name in passes:
        try:
            both = before_and_after(module, name, program.passes, prepared, weights)
            old, new = (each["main"] for each in both)
            yield name, not tvm_ffi.structural_equal(old, new) and outline(old) != outline(new)
        except Exception as error:
            yield name, f"{type(error).__name__}: {error}"


@declared_gaps()
def execute(
    program: Program,
    arguments: Sequence[Array],
    passes: Sequence[str],
    target: Mapping[str, Any],
    again: Sequence[Sequence[Array]] = (),
) -> list[Array]:
    weights = arguments[len(program.graph.inputs) :]
    main = compiled(lower_program(program), program, weights, passes, target)
    stage("run")
    runs = (main(*map(tvm.runtime.tensor, each)) for each in (arguments, *again))
    return [output.numpy() for outputs in runs for output in outputs]


def compiled(
    module: tvm.IRModule,
    program: Program,
    weights: Sequence[Array],
    passes: Sequence[str],
    target: Mapping[str, Any],
) -> Any:
    """The module's `main` after the passes, among which may be those that `program` brings."""
    stage("target")
    machine = checked_target(target)
    stage("compile")
    if target["kind"] != "llvm" and (late := [name for name in passes if BACKEND.phase(name)]):
        raise Unsupported(f"{late[0]} lowers kernels before they are scheduled for a device")
    with machine:
        module = apply_passes(module, passes, program.passes, weights)
    stage("compile")
    with tvm.transform.PassContext(disabled_pass=recipe(passes, program.passes).disabled):
        executable = tvm.compile(module, machine)
    if not runs_here(target):
        for library in executable.mod.imports if target["kind"] == "llvm" else ():
            library.inspect_source("asm")  # LLVM would select instructions only at the run.
        raise nothing_ran(target)
    if target.get("opt-level") == 0:
        executable = _linked(executable)
    return relax.VirtualMachine(executable, tvm.cpu())["main"]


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
    return (lower_symbolic if program.graph.dims else lower)(program.graph, lowerings_of(program))


def lowerings_of(program: Program) -> UserLowerings:
    return {name: pickle.loads(code) if code else None for name, code in program.lowerings.items()}


def _stand_ins(program: Program) -> list[Array]:
    """Weights for a task that is sent none."""
    return [np.broadcast_to(np.ones((), v.dtype), v.shape) for v in program.graph.parameters]
