"""Targets, in any TVM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
from tvm.target import codegen

from relay_gym.compilers.runtime.worker.protocol import NOTHING_RAN, Unsupported


def host_cpu() -> str:
    """LLVM's name for this machine's processor."""
    return str(codegen.llvm_get_system_cpu())


def checked_target(config: Mapping[str, Any]) -> Any:
    """TVM only logs an unknown processor, and compiles for a generic one. This refuses it."""
    if tvm.get_global_func(f"target.build.{config['kind']}", allow_missing=True) is None:
        raise ValueError(f"this build has no code generator for {config['kind']}")
    if "mcpu" in config and config["kind"] == "llvm":
        generic = tvm.target.Target({key: config[key] for key in config if key != "mcpu"})
        if config["mcpu"] not in map(str, codegen.llvm_get_cpu_archlist(generic)):
            raise ValueError(f"LLVM knows no CPU {config['mcpu']!r}; this one is {host_cpu()!r}")
    return tvm.target.Target(dict(config))


def runs_here(config: Mapping[str, Any]) -> bool:
    """Whether the target is a CPU of this machine's architecture."""
    host = str(codegen.llvm_get_system_triple())
    same = str(config.get("mtriple", host)).partition("-")[0] == host.partition("-")[0]
    return config["kind"] == "llvm" and same


def nothing_ran(config: Mapping[str, Any]) -> Unsupported:
    where = config.get("mtriple") or config["kind"]
    return Unsupported(f"{NOTHING_RAN}: relay-gym runs no {where} code on this machine")
