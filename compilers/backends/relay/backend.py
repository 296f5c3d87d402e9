"""The owner's side of the Relay back end."""

from __future__ import annotations

from collections.abc import Mapping

from relay_gym.compilers.backends.interface import Backend, PlanRunner, ScriptWriter
from relay_gym.compilers.backends.relay.composed import composed
from relay_gym.compilers.backends.relay.toolchain import relay_interpreter
from relay_gym.graph.ir import Graph
from relay_gym.graph.text import to_relay

WORKER = "relay_gym.compilers.backends.relay.worker"

_REWARDED = (
    "BackwardFoldScaleAxis",
    "CanonicalizeCast",
    "CanonicalizeOps",
    "CombineParallelBatchMatmul",
    "CombineParallelConv2D",
    "CombineParallelDense",
    "ConvertLayout",
    "DivToMul",
    "EliminateCommonSubexpr",
    "FastMath",
    "FoldExplicitPadding",
    "ForwardFoldScaleAxis",
    "SimplifyExpr",
    "SimplifyInference",
)
# These need LLVM or a target, change every graph or none, or only undo another pass.
_OTHERS = (
    "AlterOpLayout",
    "DeadCodeElimination",
    "DefuseOps",
    "DynamicToStatic",
    "FoldConstant",
    "FoldScaleAxis",
    "FuseOps",
    "InferType",
    "Legalize",
    "PartialEvaluate",
    "ToANormalForm",
    "ToBasicBlockNormalForm",
    "ToGraphNormalForm",
)


class RelayBackend(Backend):
    name = "relay"
    tasks = f"{WORKER}.tasks"

    @property
    def capabilities(self) -> Mapping[type, str]:
        own: dict[type, str] = {ScriptWriter: f"{WORKER}.scripts", PlanRunner: f"{WORKER}.plans"}
        return {**super().capabilities, **own}

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(sorted(_REWARDED + _OTHERS))

    @property
    def rewarded_passes(self) -> tuple[str, ...]:
        return _REWARDED

    def encode(self, graph: Graph) -> str:
        return to_relay(composed(graph))

    def interpreter(self) -> str:
        return relay_interpreter()


BACKEND = RelayBackend()
