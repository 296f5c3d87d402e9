"""The fastest plan known for each test program of Optimize-v2, with its speed-up."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from relay_gym.core.storage import read_record

RECORDS, FORMAT, VERSION = Path(__file__).with_name("records.json"), "relay-gym best plans", 1


def best_speedup(uri: str) -> float | None:
    """Over the heuristic, on one thread of the machine that the file names."""
    return float(_programs()[uri]["speedup"]) if uri in _programs() else None


@functools.cache
def _programs() -> Any:
    return read_record(RECORDS, FORMAT, VERSION)["programs"]
