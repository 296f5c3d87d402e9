"""The part of a standalone script that builds a program in Relax and compiles it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import IRModule, relax

from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.passes import Given
from relay_gym.compilers.backends.relax.recipes import Step, recipe
from relay_gym.compilers.backends.relax.worker import steps
from relay_gym.compilers.backends.relax.worker.tasks import lower_program
from relay_gym.compilers.backends.worker.targets import runs_here
from relay_gym.graph.ir import Array

_TEMPLATE = """\
import tvm
from tvm import relax
{imports}


{module}


def run(inputs):
    module = {bound}
    target = tvm.target.Target({target!r}){passes}
    {compiled}
{run}"""

_RUN = """\
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return [output.numpy() for output in main(*map(tvm.runtime.tensor, inputs))]
"""


def script(
    program: Program, passes: Sequence[str], target: Mapping[str, Any]
) -> tuple[str, dict[str, Array]]:
    """Source that defines `run(inputs)`, and the arrays that it expects in `constants`."""
    module, constants = _with_constants_as_parameters(lower_program(program))
    imports, _, text = module.script().partition("@I.ir_module")
    taken, disabled = recipe(passes, program.passes)
    hows = [each.how for each in taken]
    functions = dict.fromkeys(how.function for how in hows if how and "." not in how.function)
    quoted = [inspect.getsource(getattr(steps, name)).strip() for name in functions]
    lines = [line for each in taken for line in _lines(each)]
    if any(how and Given.WEIGHTS in how.arguments for how in hows):
        lines.insert(0, f"weights = inputs[{len(program.graph.inputs)}:]")
    compiled = "executable = tvm.compile(module, target)"
    if disabled:
        context = f"tvm.transform.PassContext(disabled_pass={list(disabled)!r})"
        compiled = f"with {context}:\n        {compiled}"
    source = _TEMPLATE.format(
        imports=re.sub(r"(?m)^# ", "", imports).strip(),
        module="\n\n\n".join([f"@I.ir_module{text}".strip(), *quoted]),
        bound='relax.transform.BindParams("main", constants)(Module)' if constants else "Module",
        target=dict(target),
        passes="\n        ".join(["\n    with target:", *lines]) if lines else "",
        compiled=compiled,
        run=_RUN if runs_here(target) else "",
    )
    return source, constants


def _lines(step: Step) -> list[str]:
    name, how, _ = step
    if how is None:
        return [f"raise NotImplementedError({f'apply your own pass {name} here'!r})"]
    arguments = [repr(argument) for argument in how.arguments]
    if "." not in how.function:
        return [f"module = {how.function}({', '.join(['module', *arguments])})"]
    function = how.function if how.function.startswith("relax.") else f"tvm.{how.function}"
    line = f"module = {function}({', '.join(arguments)})(module)"
    context = f"with tvm.transform.PassContext(config={how.config!r}):"
    return [context, f"    {line}"] if how.config else [line]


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
