"""The owner's side of the way back from Relax."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from relay_gym.compilers.backends.pipeline import Pipeline
from relay_gym.compilers.backends.relax.backend import BACKEND, WORKER
from relay_gym.compilers.backends.relax.passes import Given
from relay_gym.compilers.backends.relax.recipes import recipe
from relay_gym.compilers.backends.running import run_task
from relay_gym.compilers.runtime.tasks import Limits, Outcome, Task
from relay_gym.graph.ir import Array, Graph
from relay_gym.graph.reference import bind, random_inputs
from relay_gym.graph.sizes import static


def after_passes(graph: Graph, passes: Iterable[str] = (), limits: Limits | None = None) -> Graph:
    """The graph as it stands after some of Relax's passes, with the same inputs and weights.

    Unknown sizes are fixed at their present values.
    Raises `CompilerError` if a pass fails, or as `unsupported` if it leaves TIR functions.
    """
    names = Pipeline(passes=tuple(passes)).passes
    steps = recipe(names, BACKEND.user_passes).steps
    weights = []
    if any(step.how and Given.WEIGHTS in step.how.arguments for step in steps):
        weights = list(bind(graph, random_inputs(graph)).values())[len(graph.inputs) :]
    program = BACKEND.encode(static(graph))
    outcome = ask(
        "after_passes:after_passes", limits, program=program, passes=names, weights=weights
    )
    return with_weights(outcome.unwrap(), {value.name: value.data for value in graph.parameters})


def ask(function: str, limits: Limits | None, fresh: bool = False, **arguments: Any) -> Outcome:
    return run_task(task(function, limits, fresh, **arguments))


def task(function: str, limits: Limits | None, fresh: bool = False, **arguments: Any) -> Task:
    """A call of "module:name" in the worker's `lifting` package."""
    return Task(BACKEND, f"{WORKER}.lifting.{function}", arguments, limits or Limits(), fresh=fresh)


def with_weights(graph: Graph, weights: Mapping[str, Array | None]) -> Graph:
    """The graph whose parameters have this data, by name."""
    return graph.with_values(v._replace(data=weights[v.name]) for v in graph.parameters)
