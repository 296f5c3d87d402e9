"""The part of a standalone script that reads a program into Relay and compiles it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from relay_gym.compilers.backends.relay.passes import PASSES, function_of, with_prerequisites
from relay_gym.compilers.backends.relay.worker.rewrites import make_runnable
from relay_gym.compilers.backends.relay.worker.tasks import BUILD_CONFIG, opt_level, read, uses_vm
from relay_gym.compilers.backends.worker.targets import runs_here

_TEMPLATE = '''\
import os

os.environ["TOPHUB_LOCATION"] = "NONE"  # Relay would otherwise download tuning logs.

import tvm
from tvm import relay
from tvm.contrib import graph_executor

TEXT = r"""{text}"""


def run(inputs):
    module = relay.parse(TEXT)
    target = tvm.target.Target({target!r}){passes}
    with tvm.transform.PassContext(opt_level={level}, config={config!r}):
{build_and_run}'''

_IN_EXECUTOR = """\
        library = relay.build(module, target=target)
    executor = graph_executor.GraphModule(library["default"](tvm.cpu()))
    for index, array in enumerate(inputs):
        executor.get_input(index).copyfrom(array)
    executor.run()
    return [executor.get_output(i).numpy() for i in range(executor.get_num_outputs())]
"""

_IN_VM = """\
        executable = relay.vm.compile(module, target)
    result = tvm.runtime.vm.VirtualMachine(executable, tvm.cpu()).run(*inputs)
    return [x.numpy() for x in ([result] if isinstance(result, tvm.nd.NDArray) else result)]
"""


def script(
    program: str, passes: Sequence[str], target: Mapping[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Source that defines `run(inputs)`. The text holds its constants, so none come beside it."""
    names = (step for name in with_prerequisites(passes, program) for step in (name, "InferType"))
    steps = [line for name in names for line in _lines(name)]
    module = read(program)
    runnable = make_runnable(module)
    ending = _IN_VM if uses_vm(module, passes) else _IN_EXECUTOR
    source = _TEMPLATE.format(
        # Our own text is exact, whereas Relay prints floats to 6 digits.
        text=program if runnable is module else runnable.astext(show_meta_data=True),
        target=dict(target),
        passes="\n        ".join(["\n    with target:", *steps]) if steps else "",
        level=opt_level(passes),
        config=BUILD_CONFIG,
        build_and_run=ending if runs_here(target) else ending.splitlines(keepends=True)[0],
    )
    return source, {}


def _lines(name: str) -> list[str]:
    arguments, _, config = PASSES[name]
    line = f"module = relay.{function_of(name)}({', '.join(map(repr, arguments))})(module)"
    context = f"with tvm.transform.PassContext(config={config!r}):"
    return [context, f"    {line}"] if config else [line]
