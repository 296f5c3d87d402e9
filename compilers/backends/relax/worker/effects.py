"""Relax as an `EffectReporter`: which operations of a graph each pass rewrites."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.passes import PASSES
from relay_gym.compilers.backends.relax.worker.legalizing import legalized, operands_of
from relay_gym.compilers.backends.relax.worker.lowering import lower_node, module_of
from relay_gym.compilers.backends.relax.worker.passes import before_and_after
from relay_gym.compilers.backends.relax.worker.tasks import lowerings_of
from relay_gym.graph.ir import Node

_TARGET = tvm.target.Target("llvm")
"""Some passes ask what they compile for."""
_LEGALIZED = ("LegalizeOps",)
_TIDYING = ("EliminateCommonSubexpr", "DeadCodeElimination")
"""Other passes merge repeated calls and drop unused ones only in passing."""


class _Binding(NamedTuple):
    name: str
    kind: Hashable
    """The callee and the type of its result, or None if the value is no call."""
    operands: tuple[Hashable, ...]
    """Variables by their labels, and constants by their hashes."""
    value: Any


def rewritten_nodes(program: Program, passes: Sequence[str]) -> dict[str, list[int]]:
    """An operation is rewritten if one of its calls is replaced, or reads other data than before.

    A pass that raises has rewritten nothing.
    """
    found: dict[str, list[int]] = {}
    for label, are_users in (_label, False), (_name, True):
        if names := [name for name in passes if (name in program.passes) == are_users]:
            found |= _Comparison(program, label).nodes(names, _Comparison.rewritten)
    return found


def touched_nodes(program: Program, passes: Sequence[str]) -> dict[str, list[int]]:
    """The operations with a call that is gone, or has another callee or type, for any reason."""
    return _Comparison(program, _name).nodes(passes, _Comparison.touched)


def _name(variable: relax.Var) -> str:
    return str(variable.name)


def _label(variable: relax.Var) -> str:
    """TVM's passes keep the variables that they leave alone, but give new ones the same names."""
    name = variable.name
    return f"{name} {hash(variable)}" if name.startswith("lv") else str(name)


class _Comparison:
    """One graph before and after each of some passes. `label` tells its variables apart."""

    def __init__(self, program: Program, label: Callable[[relax.Var], str]) -> None:
        self._users, self._label = program.passes, label
        self._module, self._ends = _lowered(program, label)
        self._prepared: dict[tuple[str, ...], tvm.IRModule] = {}
        self._known: dict[tuple[int, int], tuple[Any, _Binding]] = {}
        self._bindings = functools.cache(self._read)

    def nodes(self, passes: Sequence[str], find: Callable[..., set[str]]) -> dict[str, list[int]]:
        found = {}
        for name in passes:
            with contextlib.suppress(Exception), _TARGET:
                before, after = self._before_and_after(name)
                own = name in self._users
                if own or not tvm_ffi.structural_equal(before["main"], after["main"]):
                    names = find(self, name, before, after)
                    if own and not names:  # Whatever a user's pass does is what it is for.
                        names = self.touched(name, before, after) or self._edited(before, after)
                    found[name] = sorted(set(self._operations(before, names)))
        return found

    def touched(self, name: str, before: tvm.IRModule, after: tvm.IRModule) -> set[str]:
        kept = {each[:2] for each in self._bindings(after)}
        return {each.name for each in self._bindings(before) if each.kind and each[:2] not in kept}

    def rewritten(self, name: str, before: tvm.IRModule, after: tvm.IRModule) -> set[str]:
        if name.partition(":")[0] in _TIDYING:
            return self.touched(name, before, after)
        old, new = self._bindings(before), self._bindings(after)
        kept, names = {each[:2]: each for each in new}, {each.name for each in new}
        used = _used(old)
        outlines = len(after.functions) > len(before.functions)
        lost: set[Hashable] = set()  # The variables that are gone, or computed in another way.
        found, downstream = set(), []
        for each in old:
            now, reads_lost = kept.get(each[:2]), not lost.isdisjoint(each.operands)
            if not each.kind:
                lost |= {each.name} if reads_lost else set()
            elif now is None:
                lost.add(each.name)
                if each.name in names or (
                    each.name in used and (outlines or not _is_merged(each, new, lost))
                ):
                    found.add(each.name)
            elif now is not each and _reads_otherwise(each, now, lost):
                lost.add(each.name)
                found.add(each.name)
            elif reads_lost:
                downstream.append(each)
        if downstream and name.startswith("ConvertLayout"):
            found |= self._relaid(name, before)
        return found

    def _relaid(self, name: str, before: tvm.IRModule) -> set[str]:
        """The calls that read a result in its new layout, which may have the shape of the old.

        An output gets its old layout back, so making each result an output shows which have moved.
        """
        main, old = before["main"], self._bindings(before)
        *bindings, _ = main.body.blocks[0].bindings
        results = [each.var for each in bindings if isinstance(each.var.ty, relax.TensorType)]
        outputs = relax.Var("outputs", relax.TupleType([result.ty for result in results]))
        block = relax.DataflowBlock([*bindings, relax.VarBinding(outputs, relax.Tuple(results))])
        exposed = relax.Function(main.params, relax.SeqExpr([block], outputs), outputs.ty)
        module = relax.transform.Normalize()(tvm.IRModule({"main": exposed}))
        *new, last = self._bindings(before_and_after(module, name, self._users, {})[1])
        moved = {*map(self._label, results)} - {*last.operands}
        readers = {each[:2] for each in new if not moved.isdisjoint(each.operands)}
        return {each.name for each in old if each.kind and each[:2] in readers}

    def _edited(self, before: tvm.IRModule, after: tvm.IRModule) -> set[str]:
        """The calls that differ in anything, even an attribute or the inside of a kernel."""

        def details(module: tvm.IRModule) -> Iterator[tuple[str, ...]]:
            for each in self._bindings(module):
                if each.kind:
                    args = each.value.args
                    parts = [module[x] if isinstance(x, tvm.ir.GlobalVar) else x for x in args]
                    yield each.name, *map(str, (each.value.attrs, *parts))

        return {name for name, *_ in set(details(before)) - set(details(after))}

    def _before_and_after(self, name: str) -> tuple[tvm.IRModule, tvm.IRModule]:
        needs_kernels = name not in self._users and PASSES[name].before[:1] == _LEGALIZED
        if needs_kernels and _LEGALIZED not in self._prepared:
            self._prepared[_LEGALIZED] = legalized(self._module)
        return before_and_after(self._module, name, self._users, self._prepared)

    def _read(self, module: tvm.IRModule) -> list[_Binding]:
        """A pass leaves most bindings alone, so each is read once, and known by its address."""
        found = []
        for each in (each for block in module["main"].body.blocks for each in block.bindings):
            variable, value = each.var, each.value
            if (key := (hash(variable), hash(value))) not in self._known:
                self._known[key] = variable, _binding(variable, value, self._label)
            found.append(self._known[key][1])
        return found

    def _operations(self, module: tvm.IRModule, names: set[str]) -> Iterator[int]:
        """Those to which the named calls belong."""
        is_named = False
        for each in self._bindings(module):
            is_named |= each.name in names
            if each.kind and each.name in self._ends:
                yield from [self._ends[each.name]] * is_named
                is_named = False


def _lowered(
    program: Program, label: Callable[[relax.Var], str]
) -> tuple[tvm.IRModule, dict[str, int]]:
    """The module, and the operation that each variable ends."""
    users = lowerings_of(program)
    ends: dict[str, int] = {}
    numbers = itertools.count()

    def translate(node: Node, operands: list[Any]) -> relax.Var:
        result, number = lower_node(node, operands, users), next(numbers)
        if not isinstance(result, relax.Var):
            result = relax.BlockBuilder.current().emit(result, f"operation{number}")
        ends.setdefault(label(result), number)
        return result

    return module_of(program.graph, {}, translate, lambda node, value, inferred: None), ends


def _binding(variable: relax.Var, value: Any, label: Callable[[relax.Var], str]) -> _Binding:
    kind = None
    if isinstance(value, relax.Call):
        parts = [value.op, *operands_of(value)]
        callees = [part for part in parts[:2] if isinstance(part, tvm.ir.Op | tvm.ir.GlobalVar)]
        names = (part.name if isinstance(part, tvm.ir.Op) else part.name_hint for part in callees)
        kind, parts = (*names, tvm_ffi.structural_hash(variable.ty)), parts[len(callees) :]
    elif isinstance(value, relax.Tuple):
        parts = list(value.fields)
    else:
        parts = [value.tuple_value if isinstance(value, relax.TupleGetItem) else value]
    operands = (label(x) if isinstance(x, relax.Var) else tvm_ffi.structural_hash(x) for x in parts)
    return _Binding(label(variable), kind, tuple(operands), value)


def _used(bindings: Sequence[_Binding]) -> set[Hashable]:
    """The variables on which the last depends."""
    needed: set[Hashable] = {bindings[-1].name}
    for each in reversed(bindings):
        needed.update(each.operands if each.name in needed else ())
    return needed


def _is_merged(gone: _Binding, bindings: Sequence[_Binding], lost: set[Hashable]) -> bool:
    """Whether one of `bindings` still makes the same call."""
    return any(
        other.kind == gone.kind
        and _operand_types(other) == _operand_types(gone)
        and all(a == b or a in lost for a, b in zip(gone.operands, other.operands, strict=True))
        and tvm_ffi.structural_equal(other.value.attrs, gone.value.attrs)
        for other in bindings
    )


def _reads_otherwise(old: _Binding, new: _Binding, lost: set[Hashable]) -> bool:
    """Whether a call has operands of other types, or has given up one that the pass left alone.

    A scalar does not count, since `ConvertLayout` wraps it in a transposition that does nothing.
    """
    operands = operands_of(old.value)[-len(old.operands) :]
    tensors = {name for name, x in zip(old.operands, operands) if getattr(x.ty, "ndim", 0)}  # noqa: B905
    return bool(tensors - {*new.operands} - lost) or _operand_types(old) != _operand_types(new)


def _operand_types(call: _Binding) -> list[int]:
    return [tvm_ffi.structural_hash(operand.ty) for operand in operands_of(call.value)]
