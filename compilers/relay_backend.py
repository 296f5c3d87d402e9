"""The second back end: real Relay, in TVM 0.19 under an interpreter of its own."""

from __future__ import annotations

from relay_gym.compilers.backends import Backend
from relay_gym.compilers.toolchain import relay_interpreter
from relay_gym.graph.ir import Graph
from relay_gym.graph.text import to_relay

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
    tasks = "relay_tasks"

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(sorted(_REWARDED + _OTHERS))

    @property
    def rewarded_passes(self) -> tuple[str, ...]:
        return _REWARDED

    def encode(self, graph: Graph) -> str:
        return to_relay(graph)

    def interpreter(self) -> str:
        return relay_interpreter()


BACKEND = RelayBackend()
