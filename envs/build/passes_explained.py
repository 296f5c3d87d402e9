"""What each pass of a goal looks for, in words, and which operators it needs for that."""

from __future__ import annotations

from typing import NamedTuple


class Explanation(NamedTuple):
    looks_for: str
    operators: tuple[str, ...] = ()


UNKNOWN = Explanation("a pattern of its own")

EXPLANATIONS = {
    "AdjustMatmulOrder": Explanation(
        "a matrix product of a matrix product, which is cheaper in the other order", ("matmul",)
    ),
    "CombineParallelMatmul": Explanation(
        "two matrix products of the same left operand, with different right ones", ("matmul",)
    ),
    "ConvertLayout": Explanation(
        "a convolution with its channels first, and the operations on its result that can keep"
        " the channels last, such as elementwise ones",
        ("nn.conv2d",),
    ),
    "DataflowUseInplaceCalls": Explanation(
        "an add, subtract, multiply, divide, nn.relu or nn.silu that can overwrite an operand: a"
        " result of the same shape that nothing needs afterwards"
    ),
    "DecomposeOpsForInference": Explanation("any nn.batch_norm", ("nn.batch_norm",)),
    "DispatchSortScan": Explanation("any sort, argsort, topk, cumsum, cumprod or searchsorted"),
    "EliminateCommonSubexpr": Explanation(
        "an operation that repeats an earlier one, with the same operands and attributes"
    ),
    "ExpandMatmulOfSum": Explanation(
        "a matrix product whose right operand is a sum", ("add", "matmul")
    ),
    "FastMathTransform": Explanation("any exp, erf, tanh or nn.softmax"),
    "FoldBatchnormToConv2D": Explanation(
        "an nn.batch_norm of an nn.conv2d, where the weights of both are constants",
        ("nn.conv2d", "nn.batch_norm"),
    ),
    "FuseOps": Explanation(
        "neighbours that fit into one kernel, such as an elementwise operation on a result that"
        " nothing else uses"
    ),
    "FuseOpsByPattern": Explanation(
        "a matrix product or a convolution, an add on its result, and then an nn.relu, sigmoid or"
        " tanh. Either of the last two may be missing",
        ("matmul",),
    ),
    "FuseTransposeMatmul": Explanation(
        "an nn.dense, or a matrix product whose right operand has its last two axes transposed",
        ("matmul", "transpose"),
    ),
    "OptimizeLayoutTransform": Explanation(
        "a layout_transform that undoes the one before it", ("layout_transform",)
    ),
    "RemoveRedundantReshape": Explanation(
        "a reshape or nn.batch_flatten of another one, or one that keeps the shape", ("reshape",)
    ),
    "ReorderPermuteDimsAfterConcat": Explanation(
        "a concatenate whose operands are all transposed alike", ("concatenate", "transpose")
    ),
    "ReorderTakeAfterMatmul": Explanation(
        "a matrix product whose right operand is a take of columns, by a vector of indices",
        ("matmul", "take"),
    ),
    "RewriteDataflowReshape": Explanation(
        "an operation that only gives a result another shape, and whose own result is used",
        ("reshape",),
    ),
    "ToMixedPrecision": Explanation(
        "a float32 matrix product or convolution, and operations on its result that can stay in"
        " float16",
        ("matmul",),
    ),
}
