"""The part of a standalone script that builds a program in Relax and compiles it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import IRModule, relax

from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.passes import PASSES
from relay_gym.compilers.backends.relax.worker.tasks import lower_program
from relay_gym.graph.ir import Array

_TEMPLATE = """\
import tvm
from tvm import relax
{imports}


{module}


def run(inputs):
    module = {bound}
    target = tvm.target.Target({target!r}){passes}
    main = relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]
"""


def script(
    program: Program, passes: Sequence[str], target: Mapping[str, Any]
) -> tuple[str, dict[str, Array]]:
    """Source that defines `run(inputs)`, and the arrays that it expects in `constants`."""
    module, constants = _with_constants_as_parameters(lower_program(program))
    imports, _, text = module.script().partition("@I.ir_module")
    steps = []
    for name in passes:
        if name in program.passes:
            steps.append(f"raise NotImplementedError({f'apply your own pass {name} here'!r})")
            continue
        for step in (*PASSES[name].before, name, *PASSES[name].after):
            arguments = ", ".join(map(repr, PASSES[step].arguments))
            steps.append(f"module = relax.transform.{step}({arguments})(module)")
    source = _TEMPLATE.format(
        imports=re.sub(r"(?m)^# ", "", imports).strip(),
        module=f"@I.ir_module{text}".strip(),
        bound='relax.transform.BindParams("main", constants)(Module)' if constants else "Module",
        target=dict(target),
        passes="\n        ".join(["\n    with target:", *steps]) if steps else "",
    )
    return source, constants


def _with_constants_as_parameters(module: IRModule) -> tuple[IRModule, dict[str, Array]]:
    """TVMScript writes only a scalar constant out, and refers to metadata for the others."""
    variables: list[relax.Var] = []
    constants: dict[str, Array] = {}

    class Lifter(relax.PyExprMutator):  # type: ignore[misc]
        def visit_generic_const_(self, constant: Any) -> Any:
            data = constant.value.numpy()
            if not data.ndim:
                return constant
            constants[name := f"constant_{len(constants)}"] = data
            variables.append(relax.Var(name, constant.ty))
            return variables[-1]

    main = relax.expr_functor.mutator(Lifter)().visit_expr(module["main"])
    lifted = relax.Function([*main.params, *variables], main.body, main.ret_ty, attrs=main.attrs)
    return IRModule({"main": lifted}), constants
