"""Relay as a `Checker` and a `RewriteReporter`. A program is Relay text."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relay
from tvm.contrib import graph_executor

from relay_gym.compilers.backends.relay.passes import PASSES, function_of, with_prerequisites
from relay_gym.compilers.backends.relay.worker.rewrites import make_runnable
from relay_gym.compilers.backends.worker.targets import checked_target, nothing_ran, runs_here
from relay_gym.compilers.runtime.worker.protocol import OWN_STAGE, Unsupported, fired, stage

_OPERATORS = set(map(str, tvm.ir.Op.list_op_names()))
_BACKTRACE = re.compile(r"^(Traceback .*\n(?:  .*\n)*)(\w+Error: )?", re.MULTILINE)
# TVM 0.19 describes common subexpressions with debug records that newer LLVMs refuse.
BUILD_CONFIG = {"tir.disable_cse_tir": tvm.target.codegen.llvm_version_major() > 19}


def version() -> str:
    return f"TVM {tvm.__version__}"


def infer(program: str) -> list[tuple[tuple[int, ...], str]]:
    result = read(program)["main"].ret_type
    fields = result.fields if isinstance(result, relay.TupleType) else [result]
    return [(tuple(map(int, field.shape)), str(field.dtype)) for field in fields]


def text(program: str, passes: Sequence[str]) -> str:
    return str(apply_passes(read(program), passes).astext(show_meta_data=True))


def rewriting_passes(program: str, passes: Sequence[str]) -> list[str]:
    """A pass that raises has rewritten nothing."""
    module, rewriting = read(program), []
    for name in passes:
        with contextlib.suppress(Exception):
            before = apply_passes(module, PASSES[name].before)
            if not tvm.ir.structural_equal(before["main"], _apply(before, name)["main"]):
                rewriting.append(name)
    return rewriting


def execute(
    program: str,
    arguments: Sequence[Any],
    passes: Sequence[str],
    target: Mapping[str, Any],
    again: Sequence[Sequence[Any]] = (),
) -> list[Any]:
    module = read(program)
    stage(OWN_STAGE)
    module = make_runnable(module)
    stage("target")
    machine = checked_target(target)
    with machine:
        module = apply_passes(module, passes)
    in_vm = uses_vm(module, passes)
    built = build(module, machine, opt_level(passes), in_vm)
    if not runs_here(target):
        raise nothing_ran(target)
    if in_vm:
        return _run_in_vm(built, [arguments, *again])
    executor = graph_executor.GraphModule(built["default"](tvm.cpu()))
    stage("run")
    for index, argument in enumerate(arguments):
        executor.get_input(index).copyfrom(argument)
    executor.run()
    return [executor.get_output(index).numpy() for index in range(executor.get_num_outputs())]


def uses_vm(module: Any, passes: Sequence[str]) -> bool:
    """The graph executor takes only known sizes."""
    inputs = relay.TupleType([parameter.checked_type for parameter in module["main"].params])
    return "VM" in passes or bool(relay.ty.is_dynamic(inputs))


def opt_level(passes: Sequence[str]) -> int:
    """The last that is named, or else Relay's default."""
    return [2, *(int(name[-1]) for name in passes if name.startswith("OptLevel:"))][-1]


def _run_in_vm(executable: Any, runs: Sequence[Sequence[Any]]) -> list[Any]:
    with diagnostics():
        machine = tvm.runtime.vm.VirtualMachine(executable, tvm.cpu())
    stage("run")
    outputs = []
    for arguments in runs:
        with diagnostics():
            result = machine.run(*arguments)
        outputs += [result] if isinstance(result, tvm.nd.NDArray) else list(result)
    return [output.numpy() for output in outputs]


def warm_up() -> None:
    """Compile once and fail once, so that what TVM loads lazily is shared by every worker."""
    build(read("def @main(%x: Tensor[(2), float32]) { nn.relu(%x) }"), "llvm")
    with contextlib.suppress(tvm.TVMError):  # The first backtrace reads all of TVM's symbols.
        read("def @main(%x: Tensor[(2), float32]) { nn.bias_add(%x, %x) }")


def build(module: Any, target: Any, level: int = 2, for_vm: bool = False) -> Any:
    """`relay.build`, by default at Relay's own default opt level."""
    stage("compile")
    try:
        with diagnostics(), tvm.transform.PassContext(opt_level=level, config=BUILD_CONFIG):
            return (relay.vm.compile if for_vm else relay.build)(module, target=target)
    except tvm.TVMError as error:
        if lacking := re.search(r"cannot find ShapeFunc for (\S+)", str(error)):
            raise Unsupported(f"Relay runs {lacking[1]} only with known sizes") from error
        if "#dbg_declare must be a pointer or int" in str(error):
            raise Unsupported("this LLVM is too new for the debug records of TVM 0.19") from error
        raise


def read(program: str | Unsupported) -> Any:
    """The typed module.

    Relay's parser of modules also infers types. Its parser of expressions does not, which keeps
    text that it cannot read, our mistake, apart from an ill-typed program.
    """
    if isinstance(program, Unsupported):
        raise program
    for name in re.findall(r"^  %\d+ = ([^(]+)\(", program, re.MULTILINE):
        if name not in _OPERATORS:
            raise Unsupported(f"Relay has no operator {name}")
    with diagnostics():
        module = tvm.IRModule.from_expr(relay.parse_expr(program.replace("def @main", "fn ", 1)))
        stage("infer")
        return relay.transform.InferType()(module)


def apply_passes(module: Any, passes: Sequence[str]) -> Any:
    """Run passes by name, and infer types after each."""
    for asked in passes:
        for name in with_prerequisites([asked], module["main"]):
            before, module = module, _apply(module, name)
            if name == asked and not tvm.ir.structural_equal(before, module):
                fired(name)
    return module


def _apply(module: Any, name: str) -> Any:
    stage(f"pass:{name.partition(':')[0]}")
    if name == "ToMixedPrecision" and (other := re.search("float(16|64)", str(module["main"]))):
        raise Unsupported(f"{name} assumes that every float is float32, not {other[0]}")
    transform = operator.attrgetter(function_of(name))(relay)(*PASSES[name].arguments)
    with diagnostics(), tvm.transform.PassContext(config=dict(PASSES[name].config)):
        return relay.transform.InferType()(transform(module))


@contextlib.contextmanager
def diagnostics() -> Iterator[None]:
    """Make TVM's errors state their cause.

    Relay prints its diagnostics and raises an error without them, and other errors start with
    a long backtrace. The original error stays in the task's log.
    """
    messages: list[str] = []
    tvm.ir.diagnostics.override_renderer(
        lambda context: messages.extend(str(found.message) for found in context.diagnostics)
    )
    try:
        yield
    except tvm.TVMError as error:
        cause = "\n".join(dict.fromkeys(messages)) or _BACKTRACE.sub("", str(error))
        raise type(error)(cause.strip()) from error
