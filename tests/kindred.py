"""Programs for the other signatures of a known fault, which its record lists under "also"."""

import relay_gym

_NAN = "%v = concatenate((sqrt(negative(abs(%x))), %x), axis=3);"
_INFINITY = "%v = log(zeros_like(concatenate((%x, %x), axis=3)));"
_ONES = "%v = broadcast_to(abs(%x), shape=[1, 1, 96, 96]); %r = reshape(%v, newshape=[1, -1]);"
_ZERO = "%i = zeros(shape=[1, 1, 1, 1], dtype='int64');"
_POOLS = [
    "nn.max_pool2d(%v, pool_size=[1, 2])",
    "nn.adaptive_max_pool2d(%v, output_size=[1, 1])",
    "nn.global_max_pool2d(%v)",
]
_BODIES = {
    "lost-nan": [
        _NAN + call
        for call in [
            "maximum(%v, %x)",
            "minimum(%v, %x)",
            "nn.relu6(%v)",
            "clip(%v, a_min=0, a_max=1)",
            "max(%v)",
            "min(%v)",
            "nn.l2_normalize(%v, eps=0.001)",
            _ZERO + "scatter_elements(%v, %i, %x, reduction='max')",
            _ZERO + "scatter_nd(%v, reshape(%i, newshape=[1, 1]), ones_like(%v), mode='max')",
            *_POOLS,
        ]
    ],
    "lost-infinity": [_INFINITY + call for call in ["min(negative(%v))", *_POOLS]],
    "norm-variance": [
        "%v = concatenate((%x, negative(%x)), axis=3) + 50000f; %w = reshape(%x, newshape=[1]);"
        "nn.instance_norm(%v, %w, %w)"
    ],
    "sum-float16": [
        _ONES + call
        for call in [
            "mean(%v)",
            "cumsum(%r)",
            "collapse_sum_like(%v, %x)",
            "variance(%v, zeros_like(%x))",
            "nn.softmax(%r)",
            "nn.log_softmax(%r)",
            "nn.dense(%r, %r)",
            "nn.matmul(%r, transpose(%r))",
            "matmul(%r, transpose(%r))",
            "%b = expand_dims(%r, axis=0); nn.batch_matmul(%b, %b, transpose_b=True)",
            "einsum((%r, %r), equation='ab,ab->a')",
            "nn.conv2d(%v, %v)",
            "nn.avg_pool2d(%v, pool_size=[96, 96])",
            "nn.adaptive_avg_pool2d(%v, output_size=[1, 1])",
            "nn.global_avg_pool2d(%v)",
        ]
    ],
}


def programs(name):
    dtype = "float16" if "float16" in name else "float32"
    for body in _BODIES.get(name, ()):
        text = f"def @main(%x: Tensor[(1, 1, 1, 1), {dtype}]) {{ {body} }}"
        yield relay_gym.parse(text.replace("'", '"'))
