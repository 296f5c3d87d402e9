"""The passes of Relax and TIR that a pipeline may hold.

"NAME" is a pass with its default arguments, "NAME:VARIANT" one with others, and "NAME:off" leaves
a pass out of the default build. The names of TIR passes start with "tir.".
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple


class Given(enum.Enum):
    """An argument that is known only at the run."""

    WEIGHTS = "weights"

    def __repr__(self) -> str:
        return str(self.value)


class Pass(NamedTuple):
    """How a pass is run, so that `main` keeps its signature and the program still compiles.

    `before` and `after` name other passes, which then run without their own, and `HELPERS`.
    """

    arguments: tuple[Any, ...] = ()
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    rewarded: bool = False
    function: str = ""
    """A dotted name in `tvm`, or a plain one in `worker.steps`. By default `relax.transform`'s."""
    config: Mapping[str, Any] = {}
    """Options of its `PassContext`."""


BUILD = (
    *("DispatchSampling", "DispatchSortScan", "LegalizeOps", "RewriteDataflowReshape"),
    *("ToNonDataflow", "RemovePurityChecking", "CallTIRRewrite", "StaticPlanBlockMemory"),
    *("RewriteCUDAGraph", "LowerAllocTensor", "KillAfterLastUse", "LowerRuntimeBuiltin"),
    *("ComputePrimValue", "VMShapeLower", "AttachGlobalSymbol"),
)
"""The Relax passes of the default build, in their order."""
LOWERING = BUILD[BUILD.index("RemovePurityChecking") :]
"""Those of them after which no optimisation of the graph is valid."""

HELPERS = {
    "call_as_before": Pass((Given.WEIGHTS,), function="call_as_before"),
    "enclose": Pass(function="enclose"),
    "mark_weights": Pass((Given.WEIGHTS,), function="mark_weights"),
    "outline": Pass(function="outline"),
    "take_back": Pass(function="take_back"),
    "unblock": Pass(function="unblock"),
}
"""Steps of our own, which give a pass something to work on or make its result runnable."""


def _layouts(data: str, kernel: str) -> Pass:
    """A * stands for the spatial axes."""
    layouts = {
        f"relax.nn.conv{len(axes)}d": [data.replace("*", axes), kernel.replace("*", axes)]
        for axes in ("W", "HW", "DHW")
    }
    return Pass((layouts,))


def _patterns(elementwise: bool = False, bind: bool = True, codegen: bool = False) -> Pass:
    after = _TAKEN_BACK if codegen else _INLINED
    return Pass((elementwise, bind, codegen), after=after, function="fuse_ops_by_pattern")


def _on_weights(*arguments: Any) -> Pass:
    return Pass(arguments, ("mark_weights",), ("call_as_before",))


_FUSION = Pass(before=("LegalizeOps", "AnnotateTIROpPattern"), after=("FuseTIR",))
_INLINED = ("InlinePrivateFunctions", "ConvertToDataflow")
_TAKEN_BACK = ("take_back", "LambdaLift", *_INLINED)

_RELAX = {
    "AdjustMatmulOrder": Pass(rewarded=True),
    "AllocateWorkspace": Pass(),
    "AnnotateTIROpPattern": Pass(),
    "AttachAttrLayoutFreeBuffers": Pass(
        before=("CanonicalizeBindings", "LegalizeOps", "mark_weights")
    ),
    "BindParams": Pass((Given.WEIGHTS,), after=("call_as_before",), function="bind_params"),
    "BindSymbolicVars": Pass(function="bind_symbolic_vars"),
    "BundleModelParams": _on_weights(),
    "CanonicalizeBindings": Pass(rewarded=True),
    "CombineParallelMatmul": Pass(rewarded=True),
    "ConvertLayout": _layouts("N*C", "*IO")._replace(rewarded=True),
    "ConvertLayout:NCHW": _layouts("NC*", "OI*"),
    "ConvertLayout:NCHW4c": Pass(({"relax.nn.conv2d": ["NCHW4c", "OIHW4o"]},), after=("unblock",)),
    "ConvertLayout:OHWI": _layouts("N*C", "O*I"),
    "ConvertToDataflow": Pass(before=("ToNonDataflow",)),
    "ConvertToDataflow:1": Pass((1,), before=("ToNonDataflow",)),
    "DataflowUseInplaceCalls": Pass(rewarded=True),
    "DeadCodeElimination": Pass(rewarded=True),
    "DecomposeOpsForInference": Pass(rewarded=True),
    "DecomposeOpsForTraining": Pass(),
    "DispatchSampling": Pass(function="relax.backend.DispatchSampling"),
    "DispatchSortScan": Pass(function="relax.backend.DispatchSortScan"),
    "EliminateCommonSubexpr": Pass(rewarded=True),
    "EliminateCommonSubexpr:calls": Pass((True,)),
    "ExpandMatmulOfSum": Pass(rewarded=True),
    "ExpandTupleArguments": Pass(before=("outline",)),
    "FastMathTransform": Pass(rewarded=True),
    "FoldBatchnormToConv2D": Pass(rewarded=True),
    "FoldConstant": Pass(),
    "FuseOps": _FUSION._replace(rewarded=True),
    "FuseOps:0": _FUSION._replace(arguments=(0,)),
    "FuseOps:pairs": _FUSION._replace(config={"relax.FuseOps.max_depth": 2}),
    "FuseOpsByPattern": _patterns(),
    "FuseOpsByPattern:codegen": _patterns(codegen=True),
    "FuseOpsByPattern:elementwise": _patterns(elementwise=True),
    "FuseOpsByPattern:unbound": _patterns(bind=False),
    "FuseTIR": Pass(),
    "FuseTransposeMatmul": Pass(rewarded=True),
    "InlinePrivateFunctions": Pass(before=("outline",)),
    "LambdaLift": Pass(before=("enclose",)),
    "LegalizeOps": Pass(),
    "LiftTransformParams": _on_weights(),
    "LiftTransformParams:shared": _on_weights(True),
    "MergeCompositeFunctions": Pass(before=("FuseOpsByPattern:elementwise",), after=_TAKEN_BACK),
    "Normalize": Pass(),
    "NormalizeGlobalVar": Pass(),
    "OptimizeLayoutTransform": Pass(),
    "RealizeVDevice": Pass(),
    "RemoveRedundantReshape": Pass(rewarded=True),
    "RemoveUnusedOutputs": Pass(before=("outline",)),
    "RemoveUnusedParameters": Pass(before=("outline",)),
    "ReorderPermuteDimsAfterConcat": Pass(rewarded=True),
    "ReorderTakeAfterMatmul": Pass(rewarded=True),
    "RewriteDataflowReshape": Pass(before=("LegalizeOps",), rewarded=True),
    "SpecializePrimFuncBasedOnCallSite": Pass(before=("LegalizeOps",)),
    "SplitLayoutRewritePreproc": Pass(before=("LegalizeOps",)),
    "ToMixedPrecision": Pass(),
    "ToMixedPrecision:float16": Pass(("float16",)),
    "ToNonDataflow": Pass(),
    "TopologicalSort": Pass(),
    "TopologicalSort:breadth": Pass(("breadth-first", "from-inputs")),
    "TopologicalSort:breadth-from-outputs": Pass(("breadth-first", "from-outputs")),
    "TopologicalSort:from-outputs": Pass(("depth-first", "from-outputs")),
    "UpdateParamType": Pass(function="update_param_type"),
    **{name: Pass(before=BUILD[: BUILD.index(name)]) for name in LOWERING},
}

FLATTENING = (
    *("tir.CanonicalizeLoop", "tir.LowerInitBlock", "tir.PlanAndUpdateBufferAllocationLocation"),
    *("tir.ConvertBlocksToOpaque", "tir.CompactBufferAllocation", "tir.LowerMatchBuffer"),
    *("tir.LowerOpaqueBlock", "tir.FlattenBuffer"),
)
"""The TIR passes that turn blocks into the plain loops on which the others work, in their order."""


def _tir(name: str, *arguments: Any, **options: Any) -> Pass:
    """`name` is TVM's own, such as "tirx.UnrollLoop"."""
    package, bare = name.split(".")
    needed = FLATTENING[: FLATTENING.index(f"tir.{bare}")] if f"tir.{bare}" in FLATTENING else None
    return Pass(
        arguments,
        before=(*BUILD, *(FLATTENING if needed is None else needed)),
        function=f"{package}.transform.{bare}",
        config={name: options} if options else {},
    )


_PLAIN_TIR = """
    s_tir.CanonicalizeLoop s_tir.LowerInitBlock s_tir.PlanAndUpdateBufferAllocationLocation
    s_tir.ConvertBlocksToOpaque s_tir.CompactBufferAllocation s_tir.LowerMatchBuffer
    s_tir.LowerOpaqueBlock tirx.FlattenBuffer tirx.CommonSubexprElim tirx.ConvertSSA
    s_tir.HoistExpression s_tir.HoistIfThenElse s_tir.LoopPartition tirx.RemoveAssume
    tirx.RemoveNoOp s_tir.RemoveStoreUndef s_tir.RenormalizeSplitPattern s_tir.RewriteUnsafeSelect
    tirx.SkipAssert tirx.StmtSimplify tirx.StorageRewrite tirx.UnrollLoop tirx.VectorizeLoop
""".split()  # noqa: SIM905

_TIR = {
    **{f"tir.{name.partition('.')[2]}": _tir(name) for name in _PLAIN_TIR},
    "tir.CompactBufferAllocation:loose": _tir("s_tir.CompactBufferAllocation", False),
    "tir.HoistIfThenElse:basic": _tir("s_tir.HoistIfThenElse", "basic"),
    "tir.LoopPartition:constant": _tir("s_tir.LoopPartition", partition_const_loop=True),
    "tir.NarrowDataType": _tir("tirx.NarrowDataType", 32),
    "tir.NarrowDataType:16": _tir("tirx.NarrowDataType", 16),
    "tir.StmtSimplify:thorough": _tir(
        "tirx.StmtSimplify",
        transitively_prove_inequalities=True,
        convert_boolean_to_and_of_ors=True,
        apply_constraints_to_boolean_branches=True,
    ),
    "tir.UnrollLoop:16": _tir("tirx.UnrollLoop", auto_max_step=16, explicit_unroll=True),
}

PASSES = {**_RELAX, **_TIR}

_OPTIONAL = """
    KillAfterLastUse RewriteDataflowReshape StaticPlanBlockMemory tir.CommonSubexprElim
    tir.CompactBufferAllocation tir.HoistIfThenElse tir.LoopPartition tir.NarrowDataType
    tir.PlanAndUpdateBufferAllocationLocation tir.RemoveNoOp tir.RenormalizeSplitPattern
    tir.StmtSimplify tir.StorageRewrite tir.UnrollLoop
""".split()  # noqa: SIM905
SWITCHES = tuple(f"{name}:off" for name in _OPTIONAL)
"""Each leaves a pass out of the default build, which is valid without it."""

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

EFFECT_PASSES = (
    *("AdjustMatmulOrder", "CombineParallelMatmul", "ConvertLayout", "DataflowUseInplaceCalls"),
    *("DecomposeOpsForInference", "DispatchSortScan", "EliminateCommonSubexpr"),
    *("ExpandMatmulOfSum", "FastMathTransform", "FoldBatchnormToConv2D", "FuseOps"),
    *("FuseOpsByPattern", "FuseTransposeMatmul", "OptimizeLayoutTransform"),
    *("RemoveRedundantReshape", "ReorderPermuteDimsAfterConcat", "ReorderTakeAfterMatmul"),
    *("RewriteDataflowReshape", "ToMixedPrecision"),
)

_PRODUCTS = frozenset(("matmul", "nn.matmul", "nn.dense", "nn.batch_matmul", "qnn.dense"))
_CONVOLUTIONS = frozenset(("nn.conv1d", "nn.conv2d", "nn.conv3d", "qnn.conv2d"))
_OTHER_SUMS = {"nn.attention", "nn.attention_bias", *(f"nn.conv{n}d_transpose" for n in "123")}
NEEDS: Mapping[str, Sequence[tuple[int, Set[str]]]] = {
    "AdjustMatmulOrder": [(2, _PRODUCTS)],
    "CombineParallelMatmul": [(2, _PRODUCTS)],
    "ConvertLayout": [(1, _CONVOLUTIONS)],
    "DecomposeOpsForInference": [(1, {"nn.batch_norm"})],
    "ExpandMatmulOfSum": [(1, _PRODUCTS)],
    "FoldBatchnormToConv2D": [(1, _CONVOLUTIONS), (1, {"nn.batch_norm"})],
    "FuseOpsByPattern": [(1, _PRODUCTS | _CONVOLUTIONS)],
    "FuseTransposeMatmul": [(1, _PRODUCTS)],
    "OptimizeLayoutTransform": [(2, {"layout_transform"})],
    "ReorderPermuteDimsAfterConcat": [(1, {"concatenate"})],
    "ReorderTakeAfterMatmul": [(1, _PRODUCTS)],
    "ToMixedPrecision": [(1, _PRODUCTS | _CONVOLUTIONS | _OTHER_SUMS | {"constant"})],
}
"""What a pass cannot fire without: so many of these built-in operators, or of constants."""
