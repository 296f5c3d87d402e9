"""Targets, in any TVM."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm.target import codegen

from relay_gym.compilers.runtime.worker.protocol import NOTHING_RAN, Unsupported

_FEATURES = """
    ssse3 sse4.1 sse4.2 sse4a popcnt movbe bmi2 avx avx2 f16c fma fma4 xop gfni avxvnni avx512f
    avx512cd avx512bw avx512dq avx512vl avx512ifma avx512vbmi avx512vbmi2 avx512vnni avx512bitalg
    avx512vpopcntdq avx512bf16 avx512fp16
""".split()  # noqa: SIM905
"""Those of x86 that LLVM uses unasked. Linux has the same names, with other punctuation."""
_CPU_INFO = Path("/proc/cpuinfo")


def host_cpu() -> str:
    """LLVM's name for this machine's processor."""
    return str(codegen.llvm_get_system_cpu())


def host_target() -> dict[str, Any]:
    """This CPU. A virtual machine may hide features that its name promises, or have more."""
    config: dict[str, Any] = {"kind": "llvm", "mcpu": host_cpu()}
    changes = [("-", "+")[has] + name for name, has in _disagreements(config).items()]
    return {**config, "mattr": changes} if changes else config


def missing_features(config: Mapping[str, Any]) -> list[str]:
    """Those of a target that this CPU lacks."""
    return [name for name, has in _disagreements(config).items() if not has]


def _disagreements(config: Mapping[str, Any]) -> dict[str, bool]:
    """For each feature in which this CPU differs from a target: whether this CPU has it."""
    info = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
    if not (flags := re.search(r"^flags\s*:(.*)", info, re.MULTILINE)):
        return {}
    present = flags[1].replace("_", "").split()
    promised = set(map(str, codegen.llvm_get_cpu_features(tvm.target.Target(dict(config)))))
    found = {name: name.replace(".", "") in present for name in _FEATURES}
    return {name: has for name, has in found.items() if has != (name in promised)}


def checked_target(config: Mapping[str, Any]) -> Any:
    """TVM only logs an unknown processor, and compiles for a generic one. This refuses it."""
    if tvm.get_global_func(f"target.build.{config['kind']}", allow_missing=True) is None:
        raise ValueError(f"this build has no code generator for {config['kind']}")
    if "mcpu" in config and config["kind"] == "llvm":
        generic = tvm.target.Target({key: config[key] for key in config if key != "mcpu"})
        if config["mcpu"] not in map(str, codegen.llvm_get_cpu_archlist(generic)):
            raise ValueError(f"LLVM knows no CPU {config['mcpu']!r}; this one is {host_cpu()!r}")
    is_native = config.get("mcpu") == host_cpu() and "mattr" not in config
    hidden = [f"-{name}" for name in missing_features(config)] if is_native else []
    return tvm.target.Target({**config, "mattr": hidden} if hidden else dict(config))


def runs_here(config: Mapping[str, Any]) -> bool:
    """Whether the target is a CPU of this machine's architecture."""
    host = str(codegen.llvm_get_system_triple())
    same = str(config.get("mtriple", host)).partition("-")[0] == host.partition("-")[0]
    return config["kind"] == "llvm" and same


def nothing_ran(config: Mapping[str, Any]) -> Unsupported:
    where = config.get("mtriple") or config["kind"]
    return Unsupported(f"{NOTHING_RAN}: relay-gym runs no {where} code on this machine")
