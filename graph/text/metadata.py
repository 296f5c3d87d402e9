"""The `#[metadata]` section: TVM's JSON form of the objects that have no literal."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.graph.errors import FormatError
from relay_gym.graph.ir import DTYPES, Array

# A tensor starts with: magic, reserved, device type and id, rank, type code, bits and lanes.
# Its shape and its size in bytes follow as 64-bit numbers, and then its data.
_TENSOR = struct.Struct("<QQiiiBBH")
_MAGIC = 0xDD5E40F096B4A13F
_TYPE_CODES = ("int", "uint", "float")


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
    code, bits = (1, 1) if tensor.dtype == bool else ("iuf".index(tensor.dtype.kind), 0)
    head = _TENSOR.pack(_MAGIC, 0, 1, 0, tensor.ndim, code, bits or 8 * tensor.itemsize, 1)
    sizes = np.array([*tensor.shape, tensor.nbytes], "<i8")
    return base64.b64encode(head + sizes.tobytes() + tensor.tobytes()).decode()
