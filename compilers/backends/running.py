"""Ask TVM about a graph: its types, its text, the passes that rewrite it, and its results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar

from numpy.typing import ArrayLike

from relay_gym.compilers.backends.interface import Checker, EffectReporter, RewriteReporter
from relay_gym.compilers.backends.pipeline import Pipeline
from relay_gym.compilers.backends.registry import get_backend
from relay_gym.compilers.runtime.calls import spend
from relay_gym.compilers.runtime.pool import current_pool
from relay_gym.compilers.runtime.tasks import Limits, Outcome, Task
from relay_gym.core.errors import UsageError
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.reference import bind, check_indices
from relay_gym.graph.sizes import sized_for, static

_ATTEMPTS_IF_KILLED = 3

task_runner: ContextVar[Callable[[Task], Outcome]] = ContextVar("task_runner")
"""Where it is set, a thread's tasks go through it and not straight to the pool."""


def run(
    graph: Graph,
    inputs: Mapping[str, ArrayLike] | None = None,
    backend: str = "relax",
    *,
    passes: Iterable[str] = (),
    target: str = "llvm",
    opt_level: int = 3,
    limits: Limits | None = None,
) -> list[Array]:
    """Compile the graph with TVM and run it. Raises `CompilerError` if TVM fails."""
    pipeline = Pipeline(backend, passes, target, opt_level)  # type: ignore[arg-type]
    graph = sized_for(graph, inputs)
    check_indices(graph, arguments := bind(graph, {} if inputs is None else inputs))
    return list(execute(graph, arguments, pipeline, limits).unwrap())


def execute(
    graph: Graph,
    arguments: Mapping[str, Array],
    pipeline: Pipeline,
    limits: Limits | None = None,
    again: Iterable[Mapping[str, Array]] = (),
) -> Outcome:
    """Compile and run on the arguments that `bind` returns. The value is the list of outputs.

    The same build then runs on each of `again`, at other sizes, and those outputs follow.
    """
    return run_task(execution(graph, arguments, pipeline, limits, again))


def execution(
    graph: Graph,
    arguments: Mapping[str, Array],
    pipeline: Pipeline,
    limits: Limits | None = None,
    again: Iterable[Mapping[str, Array]] = (),
) -> Task:
    """The task behind `execute`."""
    backend, leaves = get_backend(pipeline.backend), graph.inputs + graph.parameters
    first, *others = ([each[value.name] for value in leaves] for each in (arguments, *again))
    return backend.request(
        Checker.execute,
        program=backend.encode(graph),
        arguments=first,
        passes=pipeline.passes,
        target=pipeline.target_config,
        **({"again": others} if others else {}),
    ).within(limits)


def infer_types(graph: Graph, backend: str = "relax") -> Outcome:
    """TVM's own type inference. The value is the (shape, dtype) of each output."""
    chosen = get_backend(backend)
    return run_task(chosen.request(Checker.infer, chosen.encode(static(graph))))


def rewriting_passes(
    graph: Graph,
    backend: str = "relax",
    passes: Iterable[str] | None = None,
    limits: Limits | None = None,
) -> Outcome:
    """Try each pass (by default, each rewarded one) alone. The value lists those that rewrite."""
    chosen = get_backend(backend)
    names = chosen.rewarded_passes if passes is None else Pipeline(backend, tuple(passes)).passes
    return run_task(
        chosen.request(RewriteReporter.rewriting_passes, chosen.encode(graph), names).within(limits)
    )


def effects(
    graph: Graph,
    backend: str = "relax",
    passes: Iterable[str] | None = None,
    limits: Limits | None = None,
) -> set[tuple[str, str]]:
    """Each (pass, operator) where the pass, tried alone, rewrites an operation of the graph.

    The passes are by default the back end's `effect_passes`. Raises `CompilerError` if TVM crashes.
    """
    chosen = get_backend(backend)
    names = chosen.effect_passes if passes is None else Pipeline(backend, passes).passes  # type: ignore[arg-type]
    task = chosen.request(EffectReporter.rewritten_nodes, chosen.encode(graph), names)
    rewritten = run_task(task.within(limits)).unwrap()
    return {(name, graph.nodes[at].op) for name, places in rewritten.items() for at in places}


def compiler_text(graph: Graph, backend: str = "relax", passes: Iterable[str] = ()) -> str:
    """The program as TVM itself prints it, after some passes."""
    chosen, names = get_backend(backend), Pipeline(backend, tuple(passes)).passes
    return str(run_task(chosen.request(Checker.text, chosen.encode(graph), names)).unwrap())


def toolchain_version(backend: str = "relax") -> str:
    """The version of the back end's TVM."""
    return _version(backend, get_backend(backend).interpreter())


@functools.cache
def _version(backend: str, interpreter: str | None) -> str:
    return str(_run_unpaid(get_backend(backend).request(Checker.version)).unwrap())


def build_identity(backend: str = "relax") -> str:
    """A hash that changes when the back end's TVM is rebuilt, whatever its version."""
    task = Task(get_backend(backend), "relay_gym.compilers.runtime.worker.build:identity")
    return str(_run_unpaid(task).unwrap())


def host_cpu(backend: str = "relax") -> str:
    """LLVM's name for the processor on which the workers run."""
    task = Task(get_backend(backend), "relay_gym.compilers.backends.worker.targets:host_cpu")
    return str(_run_unpaid(task).unwrap())


def run_task(task: Task) -> Outcome:
    """Run a task in the current pool, and again if something else kills its worker."""
    spend()
    return _run_unpaid(task)


def _run_unpaid(task: Task) -> Outcome:
    """A question about the toolchain is free, since whether it is asked depends on caches."""
    for _ in range(_ATTEMPTS_IF_KILLED):
        if not (outcome := task_runner.get(current_pool().run)(task)).killed:
            break
    if outcome.stage == "target" and outcome.message and not outcome.killed:
        raise UsageError(f"TVM refuses the target: {outcome.message:.300}")
    return outcome
