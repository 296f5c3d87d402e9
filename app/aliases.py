"""Released import paths whose modules have moved. Each gives the very module that it names."""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "compilers.cache": "compilers.runtime.cache",
    "compilers.comparison": "compilers.oracle.comparison",
    "compilers.pool": "compilers.runtime.pool",
    "compilers.ray_pool": "compilers.runtime.ray_pool",
    "compilers.relax_backend": "compilers.backends.relax",
    "compilers.relay_backend": "compilers.backends.relay.backend",
    "compilers.running": "compilers.backends.running",
    "compilers.schedules": "compilers.backends.plans",
    "compilers.tasks": "compilers.runtime.tasks",
    "compilers.toolchain": "compilers.backends.relay.toolchain",
    "compilers.worker": "compilers.runtime.worker",
    "compilers.worker.protocol": "compilers.runtime.worker.protocol",
    "compilers.worker.relax_tasks": "compilers.backends.relax.worker.tasks",
    "graph.errors": "core.errors",
    "graph.storage": "core.storage",
}


class Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "relay_gym" and rest in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = MOVED[module.__name__.removeprefix("relay_gym.")]
        sys.modules[module.__name__] = importlib.import_module(f"relay_gym.{new}")
