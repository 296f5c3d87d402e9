"""Relax as an `EffectReporter`: which operations of a graph each pass rewrites."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.worker.lowering import lower_node, module_of
from relay_gym.compilers.backends.relax.worker.passes import before_and_after
from relay_gym.compilers.backends.relax.worker.tasks import lowerings_of
from relay_gym.graph.ir import Node

_TARGET = tvm.target.Target("llvm")
"""Some passes ask what they compile for."""


def rewritten_nodes(program: Program, passes: Sequence[str]) -> dict[str, list[int]]:
    """An operation is rewritten if one of its bindings is gone, or has another callee or type.

    A user's pass that does none of that is held to operands, attributes and kernels too. A pass
    that raises has rewritten nothing.
    """
    (module, ends), rewritten = _lowered(program), {}
    prepared: dict[tuple[str, ...], tvm.IRModule] = {}
    for name in passes:
        with contextlib.suppress(Exception), _TARGET:
            before, after = before_and_after(module, name, program.passes, prepared)
            own = name in program.passes
            if own or not tvm_ffi.structural_equal(before["main"], after["main"]):
                found = _changed(before, after, ends, False)
                rewritten[name] = found or (_changed(before, after, ends, True) if own else [])
    return rewritten


def _lowered(program: Program) -> tuple[tvm.IRModule, dict[str, int]]:
    """The module, and the operation that each variable ends. No pass gives its own such a name."""
    users = lowerings_of(program)
    ends: dict[str, int] = {}
    numbers = itertools.count()

    def translate(node: Node, operands: list[Any]) -> relax.Var:
        result, number = lower_node(node, operands, users), next(numbers)
        if not isinstance(result, relax.Var):
            result = relax.BlockBuilder.current().emit(result, f"operation{number}")
        ends.setdefault(result.name, number)
        return result

    return module_of(program.graph, {}, translate, lambda node, value, inferred: None), ends


def _changed(
    before: tvm.IRModule, after: tvm.IRModule, ends: dict[str, int], strict: bool
) -> list[int]:
    kept, changed, lost = set(_bindings(after, strict)), set(), False
    for binding in _bindings(before, strict):
        lost |= binding not in kept
        if binding[0] in ends:
            changed |= {ends[binding[0]]} if lost else set()
            lost = False
    return sorted(changed)


def _bindings(module: tvm.IRModule, strict: bool) -> Iterator[tuple[str, Hashable]]:
    """The name of each call in `main`, and what identifies the call."""
    for block in module["main"].body.blocks:
        for binding in block.bindings:
            if isinstance(call := binding.value, relax.Call):
                callees = [_name(part) for part in (call.op, *call.args[:1]) if _is_callee(part)]
                details = _details(module, call) if strict else []
                yield (
                    binding.var.name,
                    (*callees, *details, tvm_ffi.structural_hash(binding.var.ty)),
                )


def _details(module: tvm.IRModule, call: Any) -> list[Hashable]:
    parts = [module[part] if isinstance(part, tvm.ir.GlobalVar) else part for part in call.args]
    return [str(part) for part in (call.attrs, *parts)]


def _is_callee(part: Any) -> bool:
    return isinstance(part, tvm.ir.Op | tvm.ir.GlobalVar)


def _name(callee: Any) -> str:
    return str(callee.name if isinstance(callee, tvm.ir.Op) else callee.name_hint)
