"""Every operator in PyTorch, written apart from the NumPy reference in order to check it."""

import functools
import math

import numpy as np
import torch
from torch.nn import functional as F
from torch_functions import FUNCTIONS
from torch_layers import LAYERS, centred


def torch_evaluate(graph, arguments):
    """The graph's outputs from arrays for its inputs and parameters. Floats are float64."""
    known = {v.id: _tensor(arguments[v.name]) for v in graph.inputs + graph.parameters}
    known |= {value.id: _tensor(value.data) for value in graph.constants}
    for node in graph.nodes:
        results = torch_node(node, [known[value.id] for value in node.inputs])
        known |= {value.id: result for value, result in zip(node.outputs, results, strict=True)}
    return [known[value.id].numpy() for value in graph.outputs]


def torch_node(node, operands):
    result = _function(node.op)(*operands, **node.attrs)
    results = result if isinstance(result, tuple | list) else [result]
    return [
        result.to(torch.float64 if value.dtype.startswith("float") else getattr(torch, value.dtype))
        for result, value in zip(results, node.outputs, strict=True)
    ]


def _tensor(array):
    tensor = torch.from_numpy(np.array(array))
    return tensor.double() if tensor.is_floating_point() else tensor


def _function(name):
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    for part, family in (
        ("conv", _conv),
        ("adaptive", _adaptive),
        ("global", _adaptive),
        ("pool", _pool),
    ):
        if part in name:
            return lambda *operands, **attrs: family(name, *operands, **attrs)
    return getattr(torch, name)


def _to(x, source, target):
    return x.permute([source.index(letter) for letter in target])


def _channels_first(layout):
    return "".join(letter for letter in "NCDHW" if letter in layout)


def _torch_order(before, after):
    return [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]


def _conv(name, x, w, strides, padding, dilation, groups, data_layout, kernel_layout, **attrs):
    n, usual = len(strides), _channels_first(data_layout)
    x, pads = _to(x, data_layout, usual), _torch_order(padding[:n], padding[n:])
    if name.endswith("transpose"):
        w = _to(w, kernel_layout, "IO" + usual[2:])
        y = getattr(F, f"conv_transpose{n}d")(x, w, None, strides, 0, 0, groups, dilation)
        y = F.pad(F.pad(y, _torch_order([0] * n, attrs["output_padding"])), [-p for p in pads])
    else:
        w = _to(w, kernel_layout, "OI" + usual[2:])
        y = getattr(F, f"conv{n}d")(F.pad(x, pads), w, None, strides, 0, dilation, groups)
    return _to(y, usual, attrs["out_layout"] or data_layout)


def _pool(name, x, pool_size, strides, padding, dilation, layout, ceil_mode, **attrs):
    n, usual = len(strides), _channels_first(layout)
    x, pads = _to(x, layout, usual), _torch_order(padding[:n], padding[n:])
    overhang = _torch_order([0] * n, [(stride - 1) * ceil_mode for stride in strides])
    if "max" in name:
        x = F.pad(F.pad(x, pads, value=-math.inf), overhang, value=-math.inf)
        return _to(getattr(F, f"max_pool{n}d")(x, pool_size, strides, 0, dilation), usual, layout)

    def window_sums(tensor):
        flat = F.pad(tensor, overhang).flatten(0, -n - 1)[:, None]
        ones = torch.ones(1, 1, *pool_size, dtype=torch.float64)
        sums = getattr(F, f"conv{n}d")(flat, ones, None, strides, 0, dilation)
        return sums.reshape(*tensor.shape[:-n], *sums.shape[2:])

    counted = F.pad(torch.ones_like(x), pads, value=float(attrs["count_include_pad"]))
    return _to(window_sums(F.pad(x, pads)) / window_sums(counted).clamp(min=1), usual, layout)


def _adaptive(name, x, layout, out_layout, output_size=1):
    usual = _channels_first(layout)
    pool = getattr(F, name.removeprefix("nn.").replace("global", "adaptive"))
    return _to(pool(_to(x, layout, usual), output_size), usual, layout)


def _resize(x, layout, method, size=None, align_corners=None, **attrs):
    """`grid_sample` at the coordinates that the mode names; a cubic is a Catmull-Rom spline."""
    usual = _channels_first(layout)
    x = _to(x, layout, usual)
    mode = attrs.get(
        "coordinate_transformation_mode", "align_corners" if align_corners else "asymmetric"
    )
    for axis, letter in enumerate(usual[2:], 2):
        old = x.shape[axis]
        new = size[axis - 2] if size else round(old * attrs[f"scale_{letter.lower()}"])
        i = torch.arange(new, dtype=torch.float64)
        at = {
            "half_pixel": (i + 0.5) * old / new - 0.5,
            "asymmetric": i * old / new,
            "align_corners": i * (old - 1) / max(new - 1, 1),
        }[mode]
        rows = x.movedim(axis, -1)
        if "nearest" in method:
            rounds = attrs.get("rounding_method", "round" if mode == "align_corners" else "floor")
            rows = rows[
                ..., (at + (0.5 if rounds == "round" else 1e-5)).floor().clamp(0, old - 1).long()
            ]
        elif "linear" in method:
            grid = torch.stack([(2 * at + 1) / old - 1, 0 * at], -1)[None, None]
            image = rows.reshape(1, -1, 1, old)
            rows = F.grid_sample(image, grid, "bilinear", "border", False).reshape(
                *rows.shape[:-1], new
            )
        else:
            t = at - at.floor()
            p0, p1, p2, p3 = (
                rows[..., (at.floor() + k).clamp(0, old - 1).long()] for k in range(-1, 3)
            )
            cubic = 3 * (p1 - p2) + p3 - p0
            rows = p1 + 0.5 * t * (p2 - p0 + t * (2 * p0 - 5 * p1 + 4 * p2 - p3 + t * cubic))
        x = rows.movedim(-1, axis)
    return _to(x, usual, layout)


def _reduce(function):
    def reduce(x, axis, keepdims, exclude):
        named = [a % x.ndim for a in axis or ()]
        axes = [a for a in range(x.ndim) if not named or (a in named) != exclude]
        return function(x, axes, keepdim=keepdims) if axes else x

    return reduce


def _norm(function):
    """`function` takes the channels on axis 1, and gamma and beta or None."""

    def norm(x, gamma, beta, *statistics, axis, epsilon, center, scale, **attrs):
        gamma = gamma if scale else torch.ones_like(gamma)
        beta = beta if center else torch.zeros_like(beta)
        y = function(x, axis % x.ndim, gamma, beta, epsilon, *statistics, **attrs)
        return (y, *statistics) if statistics else y

    return norm


def _batch_norm(x, axis, gamma, beta, epsilon, mean, variance):
    y = F.batch_norm(x.movedim(axis, 0)[None], mean, variance, gamma, beta, eps=epsilon)
    return y[0].movedim(0, axis)


def _layer_norm(x, axis, gamma, beta, epsilon):
    return F.layer_norm(x.movedim(axis, -1), gamma.shape, gamma, beta, epsilon).movedim(-1, axis)


def _instance_norm(x, axis, gamma, beta, epsilon):
    return torch.group_norm(
        x.movedim(axis, 1).contiguous(), len(gamma), gamma, beta, epsilon
    ).movedim(1, axis)


def _group_norm(x, axis, gamma, beta, epsilon, num_groups):
    folded = x.reshape(-1, *x.shape[axis:]).contiguous()
    return torch.group_norm(folded, num_groups, gamma, beta, epsilon).reshape(x.shape)


def _product(a, b, transpose_a=False, transpose_b=True, **_):
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _strided_slice(x, begin, end, strides, slice_mode, axes):
    for axis, *bounds in zip(axes or range(len(begin)), begin, end, strides, strict=True):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[slice(*bounds)]))
    return x


def _pad(x, fill, pad_width, pad_mode):
    for axis, pair in enumerate(pad_width):
        rows = x.movedim(axis, -1)
        flat = rows.reshape(1, -1, rows.shape[-1]).double()
        options = {"value": float(fill)} if pad_mode == "constant" else {}
        flat = F.pad(flat, pair, pad_mode.replace("edge", "replicate"), **options)
        x = flat.reshape(*rows.shape[:-1], -1).movedim(-1, axis)
    return x


def _take(x, indices, batch_dims, axis, mode):
    x, axis = (x.flatten(), 0) if axis is None else (x, axis % x.ndim)
    size = x.shape[axis]
    indices = indices % size if mode == "wrap" else indices.clamp(0, size - 1)
    return x[(slice(None),) * axis + (indices.long(),)]


def _expand_dims(x, axis, num_newaxis):
    for _ in range(num_newaxis):
        x = x.unsqueeze(axis)
    return x


_FUNCTIONS = {
    **LAYERS,
    **FUNCTIONS,
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "clip": lambda x, a_min, a_max: x.clamp(a_min, a_max),
    "concatenate": lambda *parts, axis: torch.cat(parts, axis),
    "divide": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "equal": torch.eq,
    "expand_dims": _expand_dims,
    "image.resize2d": _resize,
    "image.resize3d": _resize,
    "max": _reduce(torch.amax),
    "mean": _reduce(torch.mean),
    "min": _reduce(torch.amin),
    "power": torch.pow,
    "reshape": lambda x, newshape, allowzero: x.reshape(newshape),
    "round": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "split": lambda x, indices_or_sections, axis: x.tensor_split(indices_or_sections, axis),
    "squeeze": lambda x, axis: x.squeeze() if axis is None else x.squeeze(axis),
    "strided_slice": _strided_slice,
    "sum": _reduce(torch.sum),
    "take": _take,
    "transpose": lambda x, axes: x.permute(axes or list(range(x.ndim))[::-1]),
    "nn.batch_flatten": lambda x: x.reshape(len(x), -1),
    "nn.batch_matmul": _product,
    "nn.batch_norm": _norm(_batch_norm),
    "nn.bias_add": lambda x, bias, axis: (x.movedim(axis, -1) + bias).movedim(-1, axis),
    "nn.dense": _product,
    "nn.dropout": lambda x, rate: (F.dropout(x, rate, training=False), torch.ones_like(x)),
    "nn.group_norm": _norm(_group_norm),
    "nn.instance_norm": _norm(_instance_norm),
    "nn.layer_norm": _norm(_layer_norm),
    "nn.leaky_relu": lambda x, alpha: F.leaky_relu(x, alpha),
    "nn.log_softmax": lambda x, axis: x.log_softmax(axis),
    "nn.matmul": _product,
    "nn.pad": _pad,
    "nn.prelu": lambda x, alpha, axis: F.prelu(x.movedim(axis, 0)[None], alpha)[0].movedim(0, axis),
    "nn.relu": torch.relu,
    "nn.softmax": lambda x, axis: x.softmax(axis),
    "nn.upsampling": _resize,
    "nn.upsampling3d": _resize,
    "qnn.conv2d": centred(functools.partial(_conv, "nn.conv2d")),
    "qnn.dense": centred(_product),
}
