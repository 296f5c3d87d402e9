"""The owner's side of the Relax back end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import cloudpickle

from relay_gym.compilers.backends.builds import chosen_python
from relay_gym.compilers.backends.interface import (
    Backend,
    Checker,
    EffectReporter,
    KernelScheduler,
    KernelTiler,
    PassProber,
    PlanRunner,
    RewriteReporter,
    ScriptWriter,
)
from relay_gym.compilers.backends.relax.passes import (
    EFFECT_PASSES,
    NEEDS,
    PASSES,
    SWITCHES,
    V0_PASSES,
)
from relay_gym.compilers.backends.relax.recipes import phase
from relay_gym.core.registry import Registry
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import OPERATORS

WORKER = "relay_gym.compilers.backends.relax.worker"


class Program(NamedTuple):
    """A graph, with the pickled lowerings and passes that users have registered."""

    graph: Graph
    lowerings: Mapping[str, bytes | None]
    """None for a user's operator that has no lowering."""
    passes: Mapping[str, bytes]


class RelaxBackend(Backend):
    name = "relax"
    tasks = f"{WORKER}.tasks"
    user_lowerings: ClassVar[Registry[bytes]] = Registry(__name__, "lowering")
    user_passes: ClassVar[Registry[bytes]] = Registry(__name__, "pass")
    """Subclasses share both."""

    @property
    def capabilities(self) -> Mapping[type, str]:
        return {
            Checker: self.tasks,
            RewriteReporter: self.tasks,
            PassProber: self.tasks,
            EffectReporter: f"{WORKER}.effects",
            ScriptWriter: f"{WORKER}.scripts",
            PlanRunner: f"{WORKER}.plans",
            KernelScheduler: f"{WORKER}.plans",
            KernelTiler: f"{WORKER}.tiled.tasks",
        }

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*V0_PASSES, *self.user_passes)))

    @property
    def all_passes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*PASSES, *SWITCHES, *self.passes)))

    @property
    def effect_passes(self) -> tuple[str, ...]:
        return EFFECT_PASSES

    def may_fire(self, name: str, graph: Graph) -> bool:
        """False if the graph lacks what the pass looks for, so that TVM need not be asked."""
        parts = [node.op for node in graph.nodes]
        if name in self.user_passes or not all(map(OPERATORS.is_built_in, parts)):
            return True
        parts += ["constant"] * len(graph.constants)
        return bool(self.user_lowerings) or all(
            sum(part in names for part in parts) >= least for least, names in NEEDS.get(name, ())
        )

    def phase(self, name: str) -> int:
        return 0 if name in self.user_passes else phase(name)

    @property
    def rewarded_passes(self) -> tuple[str, ...]:
        return tuple(name for name in V0_PASSES if PASSES[name].rewarded)

    def interpreter(self) -> str | None:
        return chosen_python("relax")

    def encode(self, graph: Graph) -> Program:
        users = {node.op: None for node in graph.nodes if not OPERATORS.is_built_in(node.op)}
        return Program(
            without_weights(graph), {**users, **self.user_lowerings}, {**self.user_passes}
        )


BACKEND = RelaxBackend()


def register_lowering(operator: str, lowering: Callable[..., Any]) -> None:
    """Say how Relax computes a user's operator.

    A worker calls `lowering(op, *operands, **attrs)`, where `op` is `tvm.relax.op`.
    """
    BACKEND.user_lowerings.register(operator, _by_value(lowering))


def register_pass(name: str, transform: Callable[[Any], Any]) -> None:
    """Add a pass, which a worker calls with an `IRModule` and which returns one.

    It should import TVM inside its body.
    """
    BACKEND.user_passes.register(name, _by_value(transform))


def without_weights(graph: Graph) -> Graph:
    """The graph without the data of its arguments, which is often most of its size."""
    filled = [value for value in graph.inputs + graph.parameters if value.data is not None]
    return graph.with_values(value._replace(data=None) for value in filled) if filled else graph


def _by_value(function: Callable[..., Any]) -> bytes:
    """A worker cannot import the user's module, so the function's own code is sent."""
    module = sys.modules.get(function.__module__)
    if module is None:
        return bytes(cloudpickle.dumps(function))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(module)
