"""Layers, gathers, block moves and qnn in PyTorch. `torch_reference` takes them from here."""

import re

import torch
from torch.nn import functional as F

_REDUCTIONS = {"add": "sum", "mul": "prod", "min": "amin", "max": "amax"}


def _attention(q, k, v, bias=0, *, scale, causal_mask):
    mask = torch.zeros(q.shape[1], k.shape[1], dtype=q.dtype)
    if causal_mask:
        offset = abs(q.shape[1] - k.shape[1]) * (causal_mask == "BottomRight")
        mask = torch.full_like(mask, -torch.inf).triu(offset + 1)
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*by_head, mask + bias, scale=scale).transpose(1, 2)


def _rms_norm(x, weight, axes, epsilon):
    last = tuple(range(-len(axes), 0))
    return F.rms_norm(x.movedim(axes, last), weight.shape, weight, epsilon).movedim(last, axes)


def _lrn(x, size, axis, bias, alpha, beta):
    return F.local_response_norm(x.movedim(axis, 1), size, alpha, beta, bias).movedim(1, axis)


def _gather_nd(x, indices, batch_dims, index_rank=None):
    if batch_dims == 0:
        return x[tuple(indices)]
    return torch.stack([_gather_nd(x[i], indices[:, i], batch_dims - 1) for i in range(len(x))])


def _scatter_elements(x, indices, updates, axis, reduction):
    if reduction == "update":
        return x.scatter(axis, indices.long(), updates)
    return x.scatter_reduce(axis, indices.long(), updates, _REDUCTIONS[reduction])


def _scatter_nd(x, indices, updates, mode):
    places = _gather_nd(torch.arange(x.numel()).reshape(x.shape), indices, 0)
    return _scatter_elements(x.flatten(), places.flatten(), updates.flatten(), 0, mode).view_as(x)


def _reverse_sequence(x, lengths, seq_axis, batch_axis):
    rows = zip(x.movedim((batch_axis, seq_axis), (0, 1)), lengths, strict=True)
    turned = [torch.cat([row[:length].flip(0), row[length:]]) for row, length in rows]
    return torch.stack(turned).movedim((0, 1), (batch_axis, seq_axis))


def _one_hot(indices, on, off, depth, axis, dtype):
    hot = F.one_hot(indices.long().clamp(-1, depth) + 1, depth + 2)[..., 1:-1]
    return torch.where(hot.bool(), on, off).movedim(-1, axis)


def _depth_to_space(x, block_size, layout, mode):
    x = x.movedim(layout.index("C"), 1)
    if mode == "DCR":
        x = x.unflatten(1, (block_size**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, block_size).movedim(1, layout.index("C"))


def _space_to_depth(x, block_size, layout, mode):
    x = F.pixel_unshuffle(x.movedim(layout.index("C"), 1), block_size)
    x = x.unflatten(1, (-1, block_size**2)).transpose(1, 2).flatten(1, 2)
    return x.movedim(1, layout.index("C"))


def _layout_transform(x, src_layout, dst_layout):
    """For layouts whose only block is one of the channels, in the last axis."""
    source, target = (re.sub(r"\d+c", "", layout) for layout in (src_layout, dst_layout))
    if source != src_layout:
        x = torch.cat(x.split(1, source.index("C")), -1).transpose(source.index("C"), -1)[..., 0]
    x = x.permute([source.index(letter) for letter in target])
    if target != dst_layout:
        axis, block = target.index("C"), int(dst_layout[len(target) : -1])
        x = x.unflatten(axis, (-1, block)).movedim(axis + 1, -1)
    return x


def _dequantize(x, scale, zero, axis=-1, **_):
    if scale.ndim == 0:
        return (x.double() - zero) * scale
    return ((x.double() - zero).movedim(axis, -1) * scale).movedim(-1, axis)


def _quantize(x, scale, zero, out_dtype, axis=-1):
    limits = torch.iinfo(getattr(torch, out_dtype))
    steps = x / scale if scale.ndim == 0 else (x.movedim(axis, -1) / scale).movedim(-1, axis)
    return (steps.round() + zero).clamp(limits.min, limits.max)


def _requantize(x, scale, zero, new_scale, new_zero, axis, out_dtype, **_):
    return _quantize(_dequantize(x, scale, zero, axis), new_scale, new_zero, out_dtype)


def _quantized_add(a, b, *encodings, lhs_axis, rhs_axis):
    terms = _dequantize(a, *encodings[:2], lhs_axis), _dequantize(b, *encodings[2:4], rhs_axis)
    scale, zero = encodings[4:]
    limits = torch.iinfo(a.dtype)
    return (sum((term / scale).round() for term in terms) + zero).clamp(limits.min, limits.max)


def centred(product):
    """The quantised twin of a product."""
    return lambda x, w, zero, kernel_zero, *scales, **attrs: product(
        x.double() - zero, w.double() - kernel_zero, **attrs
    )


LAYERS = {
    "adv_index": lambda x, *indices: x[indices],
    "einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "gather": lambda x, indices, axis: x.gather(axis, indices.long()),
    "gather_nd": _gather_nd,
    "layout_transform": _layout_transform,
    "matmul": lambda a, b, out_dtype: a @ b,
    "one_hot": _one_hot,
    "repeat": lambda x, repeats, axis: x.repeat_interleave(repeats, axis),
    "reverse": lambda x, axis: x.flip(axis),
    "reverse_sequence": _reverse_sequence,
    "scatter_elements": _scatter_elements,
    "scatter_nd": _scatter_nd,
    "slice_scatter": lambda x, part, axis, **bounds: x.slice_scatter(part, axis, **bounds),
    "stack": lambda *parts, axis: torch.stack(parts, axis),
    "tile": lambda x, reps: x.tile(reps),
    "nn.attention": _attention,
    "nn.attention_bias": _attention,
    "nn.depth_to_space": _depth_to_space,
    "nn.gelu": F.gelu,
    "nn.gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "nn.l2_normalize": lambda x, eps, axis: F.normalize(x, 2, axis, eps**0.5),
    "nn.lrn": _lrn,
    "nn.relu6": F.relu6,
    "nn.rms_norm": _rms_norm,
    "nn.selu": F.selu,
    "nn.silu": F.silu,
    "nn.softplus": F.softplus,
    "nn.space_to_depth": _space_to_depth,
    "qnn.add": _quantized_add,
    "qnn.dequantize": _dequantize,
    "qnn.quantize": _quantize,
    "qnn.requantize": _requantize,
}
