"""Where the files of each measured program are kept between runs, and how outputs are compared."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from relay_gym.core.storage import cache_dir

STORE = cache_dir() / "perf-optimize"
"""A folder for each program. Delete it after a change to that program."""
FORMAT = "relay-gym measured program"
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "static int8": 5e-2, "dynamic int8": 0.15}
"""For `distance`. On MiniLM in int8, ONNX Runtime and OpenVINO lie 0.09 apart."""

os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TORCHINDUCTOR_CACHE_DIR=str(STORE / "inductor"),
    TORCHINDUCTOR_COMPILE_THREADS="1",
    TORCHINDUCTOR_FREEZING="1",
)


def distance(outputs: Sequence[Any], expected: Sequence[np.ndarray]) -> float:
    """The norm of an output's error over its own norm, for the output where that is largest."""
    arrays = [x.numpy() if hasattr(x, "numpy") else x for x in outputs]
    if [x.shape for x in arrays] != [x.shape for x in expected]:
        return np.inf
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(arrays, expected, strict=True))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
