"""Apply passes by name to a Relax module."""

from __future__ import annotations

import contextlib
import operator
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from relay_gym.compilers.backends.relax.passes import EFFECT_PASSES, HELPERS, PASSES, Given
from relay_gym.compilers.backends.relax.recipes import Step, recipe, step
from relay_gym.compilers.backends.relax.worker import steps
from relay_gym.compilers.runtime.worker.protocol import Unsupported, fired, stage
from relay_gym.graph.ir import Array

UserPasses = Mapping[str, bytes]


def apply_passes(
    module: tvm.IRModule,
    passes: Sequence[str],
    user_passes: UserPasses | None = None,
    weights: Sequence[Array] = (),
) -> tvm.IRModule:
    """Run passes, each with those that it needs before and after it.

    `weights` holds the data of the last parameters of `main`.
    """
    for each in recipe(passes, user_passes or {}).steps:
        before, module = module, _apply(module, each, user_passes or {}, weights)
        if each.asked and _has_changed(before, module, each.name):
            fired(each.asked)
    return module


def _has_changed(old: tvm.IRModule, new: tvm.IRModule, name: str) -> bool:
    """A module that a pass has left too broken to compare has changed."""

    def outlines(module: tvm.IRModule) -> dict[str, object]:
        functions = module.functions.items()
        return {v.name_hint: outline(f) for v, f in functions if isinstance(f, relax.Function)}

    with contextlib.suppress(Exception):
        if tvm_ffi.structural_equal(old, new):
            return False
        return name not in EFFECT_PASSES or outlines(old) != outlines(new)
    return True


def outline(function: relax.Function) -> list[tuple[str, int]]:
    """What each binding calls, and its type. Respelling an attribute leaves this as it is."""
    return [
        (getattr(getattr(b.value, "op", None), "name", ""), tvm_ffi.structural_hash(b.var.ty))
        for block in function.body.blocks
        for b in block.bindings
    ]


def before_and_after(
    module: tvm.IRModule,
    name: str,
    user_passes: UserPasses,
    prepared: dict[tuple[str, ...], tvm.IRModule],
    weights: Sequence[Array] = (),
) -> tuple[tvm.IRModule, tvm.IRModule]:
    """The module after a pass's prerequisites, and then after the pass itself.

    `prepared` starts empty, and remembers the prerequisites for other calls with this module.
    """
    if name in user_passes:
        return module, _apply(module, Step(name, None), user_passes, weights)
    before = PASSES[name].before
    for length, other in enumerate(before, 1):
        if before[:length] not in prepared:
            prepared[before[:length]] = _apply(module, step(other), {}, weights)
        module = prepared[before[:length]]
    return module, _apply(module, step(name), {}, weights)


def _apply(
    module: tvm.IRModule, each: Step, user_passes: UserPasses, weights: Sequence[Array]
) -> tvm.IRModule:
    name, how, _ = each
    module = module.clone()  # Some passes change the module that they are given.
    if name not in HELPERS:
        stage(f"pass:{name}")
    if how is None:
        return pickle.loads(user_passes[name])(module)
    _require_precondition(name, module)
    arguments = [list(weights) if given is Given.WEIGHTS else given for given in how.arguments]
    if "." in how.function:
        with tvm.transform.PassContext(config=dict(how.config)):
            return operator.attrgetter(how.function)(tvm)(*arguments)(module)
    try:
        return getattr(steps, how.function)(module, *arguments)
    except Exception as error:
        if name not in HELPERS:
            raise
        raise Unsupported(f"our step {name} cannot handle this module: {error}") from error


def _require_precondition(name: str, module: tvm.IRModule) -> None:
    """Refuse a module for which TVM's documentation rules the pass out."""
    if name == "ToMixedPrecision":
        dtypes = {str(found.dtype) for found in _found(module, relax.TensorType)}
        if other := sorted(dtype for dtype in dtypes - {"float32"} if "float" in dtype):
            raise Unsupported(f"{name} assumes that every float is float32, not {other[0]}")
    elif name == "DecomposeOpsForTraining" and any(
        call.op == tvm.ir.Op.get("relax.nn.batch_norm") for call in _found(module, relax.Call)
    ):
        raise Unsupported(f"{name} makes batch_norm compute what training needs, not inference")


def _found(module: tvm.IRModule, kind: type) -> list[Any]:
    found: list[Any] = []
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            tvm_ffi.structural_walk(function, (kind, found.append))
    return found
