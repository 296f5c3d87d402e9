"""Sorts, scans, integer and inverse functions and made tensors in PyTorch."""

import torch


def _over_axes(function):
    """`function` reduces the last axis."""

    def reduce(x, *others, axis, keepdims, exclude, **attrs):
        named = [a % x.ndim for a in axis or ()]
        axes = [a for a in range(x.ndim) if not named or (a in named) != exclude]
        kept = [a for a in range(x.ndim) if a not in axes]
        rows = (
            t.permute(kept + axes).reshape(*[x.shape[a] for a in kept], -1) for t in (x, *others)
        )
        result = function(*rows, **attrs)
        shape = [1 if a in axes else dim for a, dim in enumerate(x.shape)]
        return result.reshape(shape) if keepdims else result

    return reduce


def _extreme(function):
    def find(rows, select_last_index):
        if select_last_index:
            return rows.shape[-1] - 1 - function(rows.flip(-1), -1)
        return function(rows, -1)

    return _over_axes(find)


def _scan(function, identity):
    def scan(x, axis, dtype, exclusive):
        x, axis = (x.flatten(), 0) if axis is None else (x, axis)
        result = function(x, axis)
        return (
            result.roll(1, axis).index_fill(axis, torch.tensor(0), identity)
            if exclusive
            else result
        )

    return scan


def _sorted(x, axis, is_ascend, dtype=None):
    return torch.sort(x, dim=axis, descending=not is_ascend, stable=True)


def _topk(x, k, axis, ret_type, is_ascend, dtype):
    values, indices = (part.narrow(axis, 0, k) for part in _sorted(x, axis, is_ascend))
    return {"both": (values, indices), "values": values, "indices": indices}[ret_type]


def _variance(rows, mean, unbiased):
    return (rows - mean).square().sum(-1) / (rows.shape[-1] - unbiased)


_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cosh
    floor_divide full_like isfinite isinf isnan log10 log2 logical_and logical_not logical_or
    logical_xor ones_like sign sinh square zeros_like
""".split()  # noqa: SIM905

FUNCTIONS = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "all": _over_axes(lambda rows: rows.all(-1)),
    "any": _over_axes(lambda rows: rows.any(-1)),
    "arange": lambda start, stop, step, dtype: torch.arange(start, stop, step),
    "argmax": _extreme(torch.argmax),
    "argmin": _extreme(torch.argmin),
    "argsort": lambda x, **attrs: _sorted(x, **attrs).indices,
    "broadcast_to": lambda x, shape, dtype: x.expand(shape),
    "broadcast_to_like": torch.Tensor.expand_as,
    "cast_like": torch.Tensor.type_as,
    "collapse_sum_like": lambda x, like: x.sum_to_size(like.shape),
    "copy": torch.clone,
    "cumprod": _scan(torch.cumprod, 1),
    "cumsum": _scan(torch.cumsum, 0),
    "eye": lambda n, m, k, dtype: torch.ones(n, m).triu(k).tril(k),
    "floor_mod": torch.remainder,
    "full": lambda fill, shape, dtype: fill.expand(shape),
    "left_shift": torch.bitwise_left_shift,
    "log_add_exp": torch.logaddexp,
    "mod": torch.fmod,
    "ones": lambda shape, dtype: torch.ones(shape),
    "prod": _over_axes(lambda rows: rows.prod(-1)),
    "reshape_like": torch.Tensor.reshape_as,
    "right_shift": torch.bitwise_right_shift,
    "searchsorted": lambda edges, x, right, dtype: torch.searchsorted(edges, x, right=right),
    "sort": lambda x, **attrs: _sorted(x, **attrs).values,
    "std": _over_axes(lambda rows: rows.std(-1, correction=0)),
    "topk": _topk,
    "trilu": lambda x, k, upper: (torch.triu if upper else torch.tril)(x, int(k)),
    "variance": _over_axes(_variance),
    "zeros": lambda shape, dtype: torch.zeros(shape),
}
