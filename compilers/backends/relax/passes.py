"""The passes of Relax that a pipeline may hold."""

from __future__ import annotations

from typing import Any, NamedTuple


class Pass(NamedTuple):
    """How one of `tvm.relax.transform` is run, so that the program stays one that compiles."""

    arguments: tuple[Any, ...] = ()
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    rewarded: bool = True


_CHANNELS_LAST = {
    "relax.nn.conv1d": ["NWC", "WIO"],
    "relax.nn.conv2d": ["NHWC", "HWIO"],
    "relax.nn.conv3d": ["NDHWC", "DHWIO"],
}

PASSES = {
    "AdjustMatmulOrder": Pass(),
    "CanonicalizeBindings": Pass(),
    "CombineParallelMatmul": Pass(),
    "ConvertLayout": Pass(arguments=(_CHANNELS_LAST,)),
    "DataflowUseInplaceCalls": Pass(),
    "DeadCodeElimination": Pass(),
    "DecomposeOpsForInference": Pass(),
    "EliminateCommonSubexpr": Pass(),
    "ExpandMatmulOfSum": Pass(),
    "FastMathTransform": Pass(),
    "FoldBatchnormToConv2D": Pass(),
    "FoldConstant": Pass(rewarded=False),  # It needs LLVM to compute the constants.
    "FuseOps": Pass(before=("LegalizeOps", "AnnotateTIROpPattern"), after=("FuseTIR",)),
    "FuseTransposeMatmul": Pass(),
    "RemoveRedundantReshape": Pass(),
    "ReorderPermuteDimsAfterConcat": Pass(),
    "ReorderTakeAfterMatmul": Pass(),
    "RewriteDataflowReshape": Pass(before=("LegalizeOps",)),
    # The rest change every graph, or only finish what another pass began.
    "AnnotateTIROpPattern": Pass(rewarded=False),
    "FuseTIR": Pass(rewarded=False),
    "LegalizeOps": Pass(rewarded=False),
    "Normalize": Pass(rewarded=False),
    "OptimizeLayoutTransform": Pass(rewarded=False),
    "ToNonDataflow": Pass(rewarded=False),
    "TopologicalSort": Pass(rewarded=False),
}

V0_PASSES = (
    *("AdjustMatmulOrder", "CanonicalizeBindings", "CombineParallelMatmul", "ConvertLayout"),
    *("DataflowUseInplaceCalls", "DeadCodeElimination", "DecomposeOpsForInference"),
    *("EliminateCommonSubexpr", "ExpandMatmulOfSum", "FastMathTransform", "FoldBatchnormToConv2D"),
    *("FoldConstant", "FuseOps", "FuseTransposeMatmul", "RemoveRedundantReshape"),
    *("ReorderPermuteDimsAfterConcat", "ReorderTakeAfterMatmul", "RewriteDataflowReshape"),
    *("AnnotateTIROpPattern", "FuseTIR", "LegalizeOps", "Normalize", "OptimizeLayoutTransform"),
    *("ToNonDataflow", "TopologicalSort"),
)
"""Those of the v0 environments, in the order of their actions."""
