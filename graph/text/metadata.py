"""The `#[metadata]` section: TVM's JSON form of the objects that have no literal."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.core.errors import FormatError
from relay_gym.graph.ir import NUMBERS, Array
from relay_gym.graph.operators.registry import MAX_RANK
from relay_gym.graph.text.scanner import UnsupportedConstruct

# A tensor starts with: magic, reserved, device type and id, rank, type code, bits and lanes.
# Its shape and its size in bytes follow as 64-bit numbers, and then its data.
_TENSOR = struct.Struct("<QQiiiBBH")
_MAGIC = 0xDD5E40F096B4A13F
_ELEMENTS = {name: ("iuf".index(name[0]), 8 * np.dtype(name).itemsize, 1) for name in NUMBERS} | {
    "bool": (1, 1, 1)
}
_DTYPES = {element: name for name, element in _ELEMENTS.items()}


def write_metadata(tensors: Sequence[Array]) -> str:
    """The section in which `meta[relay.Constant][i]` is `tensors[i]`."""
    device = {"device_type_int": "-1", "memory_scope": "4", "target": "0"}
    constant = {"_checked_type_": "0", "span": "0", "virtual_device_": "3"}
    nodes: list[dict[str, Any]] = [
        {"type_key": ""},
        {"type_key": "Map", "keys": ["relay.Constant"], "data": [2]},
        {"type_key": "Array", "data": list(range(5, 5 + len(tensors)))},
        {"type_key": "VirtualDevice", "attrs": device | {"virtual_device_id": "-1"}},
        {"type_key": "runtime.String"},
    ]
    for index in range(len(tensors)):
        nodes.append({"type_key": "relay.Constant", "attrs": constant | {"data": str(index)}})
    arrays = [_encode(tensor) for tensor in tensors]
    attrs = {"tvm_version": "0.19.0"}
    return json.dumps({"root": 1, "nodes": nodes, "b64ndarrays": arrays, "attrs": attrs})


def _encode(tensor: Array) -> str:
    head = _TENSOR.pack(_MAGIC, 0, 1, 0, tensor.ndim, *_ELEMENTS[tensor.dtype.name])
    sizes = np.array([*tensor.shape, tensor.nbytes], "<i8")
    return base64.b64encode(head + sizes.tobytes() + tensor.tobytes()).decode()


_PACKED = {
    "relay.attrs.ScanopAttrs": ("axis", "dtype", "exclusive"),
    "relay.attrs.ScatterElementsAttrs": ("axis", "reduction"),
    "relay.attrs.ScatterNDAttrs": ("mode",),
    "relay.attrs.TriluAttrs": ("upper",),
}
"""The attributes that TVM cannot print in a call."""
_IN_PLACE = {"dtype": str, "upper": int}
"""Those among them that are not the number of another node."""


def read_object(metadata: Any, kind: str, index: int) -> Any:
    """What `meta[kind][index]` stands for: an array, a number, a text or some attributes."""
    try:
        nodes = metadata["nodes"]
        table = nodes[metadata["root"]]
        node = nodes[nodes[table["data"][table["keys"][:100].index(kind)]]["data"][index]]
        if kind == "relay.Constant":
            return _decode(metadata["b64ndarrays"][int(node["attrs"]["data"])])
        if names := _PACKED.get(kind):
            return {name: _packed(nodes, name, node["attrs"][name]) for name in names}
        return _plain(node)
    except UnsupportedConstruct:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
        raise FormatError("the metadata lacks it, or is damaged") from None


def _packed(nodes: list[Any], name: str, written: str) -> Any:
    """Node 0 stands for None."""
    if name in _IN_PLACE:
        return _IN_PLACE[name](written)
    return _plain(nodes[int(written)]) if int(written) else None


def _plain(node: dict[str, Any]) -> int | str:
    match node["type_key"]:
        case "runtime.BoxInt":
            return int(node["repr_str"])
        case "IntImm":
            return int(node["attrs"]["value"])
        case "runtime.String":
            return str(node.get("repr_str", ""))
    raise UnsupportedConstruct("this kind of metadata is not supported")


def _decode(encoded: str) -> Array:
    content = base64.b64decode(encoded)
    magic, _, _, _, rank, *element = _TENSOR.unpack_from(content)
    if magic != _MAGIC or not 0 <= rank <= MAX_RANK:
        raise ValueError
    *shape, _ = struct.unpack_from(f"<{rank + 1}q", content, _TENSOR.size)
    dtype = _DTYPES.get(tuple(element))
    if dtype is None or min(shape, default=1) < 1:
        raise UnsupportedConstruct("an empty constant, or one of this dtype, is not supported")
    return np.frombuffer(content, dtype, offset=_TENSOR.size + 8 * (rank + 1)).reshape(shape)
