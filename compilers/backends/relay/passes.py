"""The passes of Relay that a pipeline may hold. Its worker reads this too, under Python 3.9.

"NAME" is a pass with its default arguments, and "NAME:VARIANT" one with others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Pass(NamedTuple):
    arguments: tuple[Any, ...] = ()
    before: tuple[str, ...] = ()
    """The passes without which it fails."""
    config: Mapping[str, Any] = {}
    """Options of its `PassContext`."""


REWARDED = (
    *("BackwardFoldScaleAxis", "CanonicalizeCast", "CanonicalizeOps"),
    *("CombineParallelBatchMatmul", "CombineParallelConv2D", "CombineParallelDense"),
    *("ConvertLayout", "DivToMul", "EliminateCommonSubexpr", "FastMath", "FoldExplicitPadding"),
    *("ForwardFoldScaleAxis", "SimplifyExpr", "SimplifyInference"),
)
# These need LLVM or a target, change every graph or none, or only undo another pass.
_UNREWARDED = (
    *("AlterOpLayout", "DeadCodeElimination", "DefuseOps", "DynamicToStatic", "FoldConstant"),
    *("FoldScaleAxis", "FuseOps", "InferType", "Legalize", "PartialEvaluate", "ToANormalForm"),
    *("ToBasicBlockNormalForm", "ToGraphNormalForm"),
)
V0_PASSES = tuple(sorted(REWARDED + _UNREWARDED))
"""Those of the v0 environments, in the order of their actions."""

_SPLIT_NORMS = ("SimplifyInference",)
_SPLIT_QNN = ("qnn.CanonicalizeOps",)
"""For passes that put a variable in the place of a scale, which qnn needs as a constant."""

PASSES = {
    **dict.fromkeys(V0_PASSES, Pass()),
    "AnnotateSpans": Pass(),
    "BatchingOps": Pass(),
    "CanonicalizeCast": Pass(before=_SPLIT_NORMS),
    "CapturePostDfsIndexInSpans": Pass(),
    "CombineParallelBatchMatmul:pairs": Pass((2,)),
    "CombineParallelConv2D:pairs": Pass((2,)),
    "CombineParallelDense:concatenated": Pass((2, False)),
    "CombineParallelDense:pairs": Pass((2,)),
    "ConvertLayout": Pass(({"nn.conv2d": ["NHWC", "default"]},)),
    "ConvertLayout:NCHW": Pass(({"nn.conv2d": ["NCHW", "default"]},)),
    "DeadCodeElimination:inline": Pass((True,)),
    "EtaExpand": Pass((True, True)),
    "FakeQuantizationToInteger": Pass(),
    "FakeQuantizationToInteger:qat": Pass((False, True)),
    "FoldConstant:qnn": Pass((True,)),
    "FuseOps": Pass(before=_SPLIT_QNN + _SPLIT_NORMS),
    "FuseOps:0": Pass((0,), _SPLIT_QNN + _SPLIT_NORMS),
    "Inline": Pass(),
    "LambdaLift": Pass(),
    "PartialEvaluate": Pass(before=(*_SPLIT_QNN, *_SPLIT_NORMS, "ToANormalForm")),
    "RemoveUnusedFunctions": Pass(),
    "SplitArgs": Pass((3,)),
    "ToANormalForm": Pass(before=_SPLIT_QNN),
    "ToBasicBlockNormalForm": Pass(before=_SPLIT_QNN),
    "ToMixedPrecision": Pass(config={"relay.ToMixedPrecision.keep_orig_output_dtype": True}),
    "qnn.CanonicalizeOps": Pass(),
    "qnn.Legalize": Pass(),
}

BUILD_OPTIONS = ("OptLevel:0", "OptLevel:1", "OptLevel:2", "OptLevel:3", "VM")
"""They stand among the passes of a pipeline, so that a fault can be put down to one."""


def function_of(name: str) -> str:
    """Its dotted name in `tvm.relay`."""
    package, dot, bare = name.partition(":")[0].rpartition(".")
    return f"{package}{dot}transform.{bare}"


def with_prerequisites(passes: Sequence[str], program: object) -> list[str]:
    """Without the options of the build. A program whose text has no qnn is not prepared for it."""
    steps = []
    for name in (name for name in passes if name not in BUILD_OPTIONS):
        steps += [s for s in PASSES[name].before if s not in _SPLIT_QNN or "qnn." in str(program)]
        steps.append(name)
    return steps
