"""The task that shows what passes make of a graph."""

from __future__ import annotations

from collections.abc import Sequence

from relay_gym.compilers.backends.relax.backend import Program
from relay_gym.compilers.backends.relax.worker.lifting.walk import lift
from relay_gym.compilers.backends.relax.worker.passes import apply_passes
from relay_gym.compilers.backends.relax.worker.tasks import lower_program
from relay_gym.compilers.runtime.worker.protocol import OWN_STAGE, stage
from relay_gym.graph.ir import Array, Graph


def after_passes(program: Program, passes: Sequence[str], weights: Sequence[Array]) -> Graph:
    module = apply_passes(lower_program(program), passes, program.passes, weights)
    stage(OWN_STAGE)
    arguments = program.graph.inputs + program.graph.parameters
    return lift(module, [(value.kind, value.name) for value in arguments])
