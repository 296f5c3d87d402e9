"""The released lists of operators. Their order is that of actions and ids, so none may change."""

V0_OPERATORS = tuple(
    """
    ceil cos erf exp floor round sigmoid sin tan tanh trunc log sqrt rsqrt abs negative nn.relu sign
    copy logical_not nn.leaky_relu clip cast nn.dropout add subtract multiply maximum minimum divide
    power logical_and logical_or equal not_equal less less_equal greater greater_equal where
    nn.dense nn.matmul nn.batch_matmul nn.conv1d nn.conv1d_transpose nn.conv2d nn.conv2d_transpose
    nn.conv3d nn.conv3d_transpose strided_slice nn.pad take scatter_elements nn.bias_add nn.prelu
    nn.batch_norm nn.layer_norm nn.instance_norm nn.group_norm nn.max_pool1d nn.adaptive_max_pool1d
    nn.avg_pool1d nn.adaptive_avg_pool1d nn.max_pool2d nn.adaptive_max_pool2d nn.global_max_pool2d
    nn.avg_pool2d nn.adaptive_avg_pool2d nn.global_avg_pool2d nn.max_pool3d nn.adaptive_max_pool3d
    nn.avg_pool3d nn.adaptive_avg_pool3d sum max min mean variance nn.softmax nn.log_softmax
    nn.upsampling nn.upsampling3d image.resize2d reshape expand_dims squeeze nn.batch_flatten
    transpose concatenate split broadcast_to
    """.split()  # noqa: SIM905
)
"""The operators that Optimize-v0 tells apart."""

_NOT_IN_ALL = {
    *("sign", "copy", "logical_not", "logical_and", "logical_or"),
    *("scatter_elements", "variance", "broadcast_to"),
}

_NEW_IN_V1 = """
    nn.attention nn.attention_bias nn.gelu nn.gelu_tanh nn.silu nn.softplus nn.selu nn.relu6
    nn.rms_norm nn.lrn nn.l2_normalize einsum matmul gather gather_nd scatter_nd scatter_elements
    slice_scatter adv_index reverse_sequence one_hot tile repeat stack reverse nn.depth_to_space
    nn.space_to_depth image.resize3d layout_transform qnn.quantize qnn.dequantize qnn.requantize
    qnn.add qnn.dense qnn.conv2d
    sign copy logical_not logical_and logical_or logical_xor variance broadcast_to
    log2 log10 asin acos atan sinh cosh asinh acosh atanh square isnan isinf isfinite atan2
    log_add_exp floor_divide floor_mod mod left_shift right_shift bitwise_not bitwise_and bitwise_or
    bitwise_xor argmax argmin sort argsort topk searchsorted prod any all std cumsum cumprod
    zeros ones zeros_like ones_like full full_like arange eye trilu
    reshape_like broadcast_to_like collapse_sum_like cast_like
""".split()  # noqa: SIM905

OPSETS: dict[str, tuple[str, ...]] = {
    "common": (
        *("sigmoid", "add", "subtract", "multiply", "maximum", "minimum"),
        *("reshape", "transpose", "concatenate", "strided_slice"),
        *("nn.relu", "nn.leaky_relu", "nn.prelu", "nn.softmax", "nn.conv1d", "nn.conv2d"),
        *("nn.max_pool2d", "nn.avg_pool2d", "nn.pad", "nn.batch_norm", "nn.dense", "nn.bias_add"),
    ),
    "all": tuple(sorted(set(V0_OPERATORS) - _NOT_IN_ALL)),
    "all-v1": tuple(sorted(set(V0_OPERATORS) - _NOT_IN_ALL | set(_NEW_IN_V1))),
}
"""The named sets. None changes when an operator is added, so generated graphs stay put."""

DEFAULT_BOUNDS: dict[str, dict[str, object]] = {
    "all-v1": {
        "dtypes": ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")
    }
}
"""Where a set's bounds differ from the defaults of `Bounds`."""
