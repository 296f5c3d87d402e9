"""How a graph is compiled: a back end, passes and a target."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from relay_gym.compilers.backends.registry import get_backend
from relay_gym.core.errors import UsageError, unknown, whole_number

DEVICES = ("cuda", "opencl", "webgpu")
"""The kinds of target for which a program is compiled, and not run."""


@dataclass(frozen=True)
class Pipeline:
    """How a graph is compiled: some passes, and then the back end's default build.

    `target` is a kind such as "llvm", with options as in "llvm -mcpu=znver1", or TVM's JSON.
    `opt_level` is LLVM's: 0 turns its optimiser off. The compiled program must give NaN wherever
    the reference does, unless `strict_nan` is false.
    """

    backend: str = "relax"
    passes: tuple[str, ...] = ()
    target: str = "llvm"
    opt_level: int = 3
    strict_nan: bool = True

    def __post_init__(self) -> None:
        given: Iterable[str] = self.passes
        object.__setattr__(self, "passes", (given,) if isinstance(given, str) else tuple(given))
        known = get_backend(self.backend).all_passes
        for name in self.passes:
            if name not in known:
                raise unknown(f"{self.backend} pass", name, known)
        whole_number("opt_level", self.opt_level, 0, 3)
        target_config(self.target, self.opt_level, DEVICES)

    @property
    def target_config(self) -> Mapping[str, Any]:
        return target_config(self.target, self.opt_level, DEVICES)


def target_config(target: str, opt_level: int, devices: Iterable[str] = ()) -> Mapping[str, Any]:
    """A target in the dictionary form that every TVM takes. Its kind is llvm or in `devices`."""
    try:
        if target.lstrip().startswith("{"):
            config = dict(json.loads(target))
        else:
            kind, *options = target.split()
            config = {"kind": kind, **dict(o.lstrip("-").split("=", 1) for o in options)}
    except (ValueError, AttributeError):
        raise UsageError(f"the target {target!r} is not like 'llvm' or 'llvm -mcpu=NAME'") from None
    if config.get("kind") not in (kinds := ["llvm", *devices]):
        raise unknown("target kind", config.get("kind"), kinds)
    for name, value in config.items():
        if isinstance(value, str) and name in ("mattr", "keys", "cl-opt"):
            config[name] = value.split(",")
        elif isinstance(value, str) and value.isdigit():
            config[name] = int(value)
    return (
        config if opt_level == 3 or config["kind"] != "llvm" else config | {"opt-level": opt_level}
    )
