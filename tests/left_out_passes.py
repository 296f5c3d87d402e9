"""The passes of each TVM that no pipeline offers, by the reason for leaving them out."""

LEFT_OUT = {
    "relax": {
        "It makes another program, for which there is no reference.": ("Gradient"),
        "They pass data through callbacks, so `main` no longer takes arrays.": (
            "LazyGetInput LazySetOutput LazyTransformParams"
        ),
        "They need a tuning run or its database.": (
            "MetaScheduleApplyDatabase MetaScheduleTuneIRMod MetaScheduleTuneTIR"
        ),
        "They need hand-written kernels or an external code generator.": (
            "AlterOpImpl AttachExternModules RunCodegen SplitCallTIRByPattern"
        ),
        "They are for programs on several devices.": (
            "IPCAllReduceRewrite LowerGPUIPCAllocStorage UpdateVDevice"
        ),
        "It is the old name of `LowerRuntimeBuiltin`.": ("VMBuiltinLower"),
        "They are the last steps of every build, which make kernels callable on the target.": (
            "tir.AnnotateEntryFunc tir.BindTarget tir.LowerIntrin tir.LowerTVMBuiltin"
            " tir.MakePackedAPI tir.SplitHostDevice tir.VerifyMemory"
        ),
        "They are for GPUs.": (
            "tir.DecorateDeviceScope tir.DefaultGPUSchedule tir.InferFragment"
            " tir.InjectPTXAsyncCopy tir.InjectPTXLDG32 tir.InjectPermutedLayout"
            " tir.LiftThreadBinding tir.LowerAutoCopy tir.LowerCrossThreadReduction"
            " tir.LowerThreadAllreduce tir.LowerWarpMemory tir.ManifestSharedMemoryLocalStage"
            " tir.MergeSharedMemoryAllocations tir.ThreadSync tir.TransformMmaBufferLayout"
            " tir.UnifyThreadBinding"
        ),
        "They are for Hexagon.": ("tir.LowerAsyncDMA tir.LowerVtcmAlloc tir.VerifyVTCMLimit"),
        "They act on what only a schedule or hand-written TIR holds.": (
            "tir.AnnotateIrregularLoop tir.InjectDoubleBuffer tir.InjectSoftwarePipeline"
            " tir.InjectVirtualThread tir.InlinePrivateFunctions tir.LowerTIRx tir.LowerTIRxOpaque"
            " tir.PointerValueTypeRewrite tir.RemoveWeightLayoutRewriteBlock"
            " tir.TilePrimitiveDispatch tir.UseAssumeToReduceBranches"
        ),
        "Graphs have no bfloat16 or float8.": (
            "tir.BF16ComputeLegalize tir.BF16StorageLegalize tir.FP8ComputeLegalize"
            " tir.FP8StorageLegalize"
        ),
        "It also narrows int64 data, which changes what a kernel takes.": (
            "tir.ForceNarrowIndexToInt32"
        ),
        "They instrument a kernel and optimise nothing.": (
            "tir.InstrumentBoundCheckers tir.InstrumentProfileIntrinsics"
        ),
        "They wrap a function of the caller's.": ("tir.Apply tir.Filter"),
    },
    "relay": {
        "They make another program, or one that is called in another way.": (
            "FirstOrderGradient LazyGradientInit ChangeBatch FlexibleShapeDispatch ToCPS"
        ),
        "They split a program for an external code generator.": (
            "AnnotateTarget CollagePartition InlineCompilerFunctionsBoundTo"
            " MarkCompilerFunctionsAsExtern MergeCompilerRegions MergeComposite"
            " OutlineCompilerFunctionsWithExistingGlobalSymbols PartitionGraph"
        ),
        "They need sparse weights, or weights that the caller has converted.": (
            "Conv2dToSparse Conv2dToSparse2 DenseToSparse SimplifyFCTranspose"
        ),
        "They are inner steps of the build.": ("ManifestLifetimes PlanDevices"),
        "It looks for `nn.space_to_batch_nd`, which graphs do not have.": ("FlattenAtrousConv"),
        "They take an expression, not a module.": (
            "Defunctionalization FoldConstantExpr InferTypeLocal ToANormalFormExpr"
        ),
    },
}
