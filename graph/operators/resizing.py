"""Resizing of images, and upsampling, which is a resize by a factor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relay_gym.graph.choices import Call, Choice, Choices, Scope, among, flag
from relay_gym.graph.ir import DTYPES, FLOATS, Array, Node, Shape, TensorType, Value
from relay_gym.graph.operators.attributes import Flag, Int, Ints, Real, Reals, Text
from relay_gym.graph.operators.elementwise import floats_only
from relay_gym.graph.operators.numerics import UNIT, Effort, Numerics
from relay_gym.graph.operators.pooling import resized, resizing_effort, spatial_axes
from relay_gym.graph.operators.registry import declare, exactly, support
from relay_gym.graph.operators.windows import layout_choice, spatial

_F = np.float32  # TVM finds coordinates in float32, which decides the nearest element at a tie.

_COORDINATES: dict[str, Callable[[Array, int, int], Array]] = {
    "half_pixel": lambda i, old, new: (i + 0.5) * (_F(old) / _F(new)) - 0.5,
    "align_corners": lambda i, old, new: i * (_F(old - 1) / _F(max(new - 1, 1))),
    "asymmetric": lambda i, old, new: i * (_F(old) / _F(new)),
    "pytorch_half_pixel": lambda i, old, new: ((i + 0.5) * (_F(old) / _F(new)) - 0.5) * (new > 1),
    "tf_half_pixel_for_nn": lambda i, old, new: (i + 0.5) * (_F(old) / _F(new)),
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round": lambda at: np.floor(at + 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "floor": lambda at: np.floor(at + 1e-5),
    "ceil": lambda at: np.ceil(at - 1e-5),
}
_METHODS = ("nearest_neighbor", "linear", "cubic")
_TRANSFORMS = ("half_pixel", "asymmetric", "align_corners")


def as_resize(shape: Shape, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of any operator here, in one form: those of a resize, with no gaps."""
    layout, method = attrs["layout"], attrs["method"]
    letters = spatial(len(shape) - 2)
    size = attrs.get("size") or tuple(
        round(shape[layout.index(letter)] * _F(attrs[f"scale_{letter.lower()}"]))  # Ties to even.
        for letter in letters
    )
    transform = attrs.get("coordinate_transformation_mode") or (
        "align_corners" if attrs["align_corners"] else "asymmetric"
    )
    return {
        "size": size,
        "layout": layout,
        "method": method.removeprefix("bi").removeprefix("tri"),
        "coordinate_transformation_mode": transform,
        "rounding_method": attrs.get("rounding_method")
        or ("round" if transform == "align_corners" else "floor"),
        "cubic_alpha": attrs.get("cubic_alpha", -0.5),
        "cubic_exclude": attrs.get("cubic_exclude", 0),
    }


def source_coordinates(transform: str, old: int, new: int) -> Array:
    """Where each new element along an axis lies among the old ones."""
    return _COORDINATES[transform](np.arange(new, dtype=_F), old, new)


def resizing_taps(old: int, new: int, how: Mapping[str, Any]) -> tuple[Array, Array | None]:
    """For each new element along an axis, the old ones that it mixes and their weights."""
    at = source_coordinates(how["coordinate_transformation_mode"], old, new)
    if how["method"] == "nearest_neighbor":
        return _ROUNDINGS[how["rounding_method"]](at)[:, None], None
    offsets = (0, 1) if how["method"] == "linear" else (-1, 0, 1, 2)
    indices = np.floor(at).astype(float)[:, None] + offsets
    distance = np.abs(indices - at[:, None])
    if how["method"] == "linear":
        return indices, 1 - distance
    alpha = how["cubic_alpha"]
    near = ((alpha + 2) * distance - (alpha + 3)) * distance**2 + 1
    weights = np.where(
        distance <= 1, near, alpha * (((distance - 5) * distance + 8) * distance - 4)
    )
    if how["cubic_exclude"]:
        weights = weights * ((indices >= 0) & (indices < old))
        weights /= weights.sum(-1, keepdims=True)
    return indices, weights


def _resize(x: Array, **attrs: Any) -> Array:
    how = as_resize(x.shape, attrs)
    for axis, new in zip(spatial_axes(how["layout"], x.ndim - 2), how["size"], strict=True):
        indices, weights = resizing_taps(x.shape[axis], new, how)
        met = np.moveaxis(x, axis, -1)[..., indices.astype(int).clip(0, x.shape[axis] - 1)]
        x = np.moveaxis(met[..., 0] if weights is None else (met * weights).sum(-1), -1, axis)
    return x


def _infer_resize(x: Value, **attrs: Any) -> TensorType:
    scales = [value for name, value in attrs.items() if name.startswith("scale_")]
    support(all(0 < scale < 1e6 for scale in scales), "a scale must be above 0 and below a million")
    size = lambda dims: as_resize(x.shape, attrs)["size"]  # noqa: E731
    shape, dtype = resized(x, attrs["layout"], len(x.shape) - 2, size)
    dtype = attrs.get("out_dtype") or dtype
    support(dtype in FLOATS or x.dtype not in FLOATS, "floats cannot be resized to integers")
    return TensorType(shape, dtype)


def _choose_scales(scope: Scope, x: Value) -> Choices[tuple[dict[str, Any], bool]]:
    """The layout and the scales, and whether the corners of the result can be aligned."""
    n, size, alignable = len(x.shape) - 2, x.size, True
    attrs = {"layout": (yield layout_choice(scope.bounds, n))}
    for letter in spatial(n):
        scale = yield Choice("scale", (1, 2) if 2 * size <= scope.bounds.size else (1,))
        attrs[f"scale_{letter.lower()}"] = scale
        size *= scale
        alignable &= x.shape[attrs["layout"].index(letter)] * scale > 1
    return attrs, alignable


def _choose_upsampling(scope: Scope, x: Value) -> Choices[Call]:
    attrs, alignable = yield from _choose_scales(scope, x)
    attrs["method"] = yield Choice("method", ("nearest_neighbor", "bilinear", "bicubic"))
    return [x], attrs | {"align_corners": alignable and (yield flag("align_corners"))}


def _choose_upsampling3d(scope: Scope, x: Value) -> Choices[Call]:
    attrs, alignable = yield from _choose_scales(scope, x)
    attrs["method"] = yield Choice("method", ("nearest_neighbor", "trilinear"))
    transform = yield Choice("transform", _TRANSFORMS[: 2 + alignable])
    return [x], attrs | {"coordinate_transformation_mode": transform}


def _choose_resize(scope: Scope, x: Value) -> Choices[Call]:
    layout = yield layout_choice(scope.bounds, len(x.shape) - 2)
    total, size = x.size, []
    for axis in spatial_axes(layout, len(x.shape) - 2):
        total //= x.shape[axis]
        most = min(2 * x.shape[axis], scope.bounds.size // total)
        size.append((yield among("output_size", range(1, most + 1))))
        total *= size[-1]
    return [x], {
        "size": size,
        "layout": layout,
        "method": (yield Choice("method", _METHODS)),
        "coordinate_transformation_mode": (
            yield Choice("transform", _TRANSFORMS[: 2 + (min(size) > 1)])
        ),
        "rounding_method": "floor",  # The others have ties, which any rounding error decides.
    }


def _interpolates(node: Node) -> bool:
    return bool(node.attrs["method"] != "nearest_neighbor")


def _unit(node: Node) -> float:
    """TVM works out coordinates and weights in 32 bits."""
    dtypes = node.inputs[0].dtype, node.outputs[0].dtype
    if not _interpolates(node):
        return UNIT["float32"] if dtypes[1] == "float64" else 0.0
    return max(UNIT.get(dtype, 0) for dtype in (*dtypes, "float32"))


def _terms(node: Node) -> int:
    """The error of a coordinate grows with the size."""
    x = node.inputs[0]
    return 16 * (max(x.shape) ** 2 if x.dtype != "float16" else 1)


def _effort(node: Node) -> Effort:
    method = as_resize(node.inputs[0].shape, node.attrs)["method"]
    return resizing_effort(node, {"linear": 2, "cubic": 4}.get(method, 1))


_SHARED: dict[str, Any] = {
    "infer": _infer_resize,
    "effort": _effort,
    "generated_for": floats_only,
    # TVM may multiply by zeros that the reference skips, and 0 * NaN is NaN.
    "numerics": Numerics(
        unit=_unit,
        terms=_terms,
        rounds_integers=_interpolates,
        spread=lambda site, _: _interpolates(site.node) or None,
    ),
}
_TRANSFORM = Text("half_pixel", tuple(_COORDINATES))

declare(
    "nn.upsampling",
    _resize,
    attrs={
        "scale_h": Real(),
        "scale_w": Real(),
        "layout": Text("NCHW"),
        "method": Text("nearest_neighbor", ("nearest_neighbor", "bilinear", "bicubic")),
        "align_corners": Flag(False),
    },
    choices=_choose_upsampling,
    ranks=exactly(4),
    **_SHARED,
)
declare(
    "nn.upsampling3d",
    _resize,
    attrs={
        "scale_d": Real(),
        "scale_h": Real(),
        "scale_w": Real(),
        "layout": Text("NCDHW"),
        "method": Text("nearest_neighbor", ("nearest_neighbor", "trilinear")),
        "coordinate_transformation_mode": _TRANSFORM,
    },
    choices=_choose_upsampling3d,
    ranks=exactly(5),
    **_SHARED,
)
for _n in (2, 3):
    declare(
        f"image.resize{_n}d",
        _resize,
        attrs={
            "size": Ints(least=1, length=_n),
            "roi": Reals((0.0,) * 2 * _n),
            "layout": Text("NC" + spatial(_n)),
            "method": Text("linear", _METHODS),
            "coordinate_transformation_mode": _TRANSFORM,
            "rounding_method": Text("round", ("", *_ROUNDINGS)),
            "cubic_alpha": Real(-0.5),
            "cubic_exclude": Int(0, least=0),
            "extrapolation_value": Real(0.0),
            "out_dtype": Text("", ("", *DTYPES)),
        },
        choices=_choose_resize,
        ranks=exactly(_n + 2),
        **_SHARED,
    )
