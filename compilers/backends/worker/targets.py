"""Targets, in any TVM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
from tvm.target import codegen


def host_cpu() -> str:
    """LLVM's name for this machine's processor."""
    return str(codegen.llvm_get_system_cpu())


def checked_target(config: Mapping[str, Any]) -> Any:
    """TVM only logs an unknown processor, and compiles for a generic one. This refuses it."""
    if "mcpu" in config:
        generic = tvm.target.Target({key: config[key] for key in config if key != "mcpu"})
        if config["mcpu"] not in map(str, codegen.llvm_get_cpu_archlist(generic)):
            raise ValueError(f"LLVM knows no CPU {config['mcpu']!r}; this one is {host_cpu()!r}")
    return tvm.target.Target(dict(config))
