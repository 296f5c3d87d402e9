"""Gymnasium environments for reinforcement learning on tensor compilers.

Importing this package registers the environments. It loads neither TVM nor PyTorch.
"""

from __future__ import annotations

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from relay_gym.agents.tasks import register_task as register_task

if TYPE_CHECKING:
    from relay_gym.agents.rewriting.graphs import rewrite as rewrite
    from relay_gym.compilers.backends import Pipeline as Pipeline
    from relay_gym.compilers.backends.running import effects as effects
    from relay_gym.compilers.backends.running import run as run
    from relay_gym.compilers.loading import load as load
    from relay_gym.compilers.oracle import check as check
    from relay_gym.compilers.runtime.tasks import Verdict as Verdict
    from relay_gym.compilers.tuning.libraries import load_library as load_library
    from relay_gym.core.errors import Error as Error
    from relay_gym.graph.builder import GraphBuilder as GraphBuilder
    from relay_gym.graph.generators import generate as generate
    from relay_gym.graph.ir import Graph as Graph
    from relay_gym.graph.reference import evaluate as evaluate
    from relay_gym.graph.reference import random_inputs as random_inputs
    from relay_gym.graph.rules import cost as cost
    from relay_gym.graph.text import parse as parse
    from relay_gym.graph.text import save as save
    from relay_gym.graph.text import to_relay as to_relay
    from relay_gym.graph.tracing import trace as trace
    from relay_gym.wrappers import fork as fork

__version__ = "0.2.0"

# Each public name is imported on first use, so that the command line starts quickly.
_HOMES = {
    "Error": "core.errors",
    "Graph": "graph.ir",
    "GraphBuilder": "graph.builder",
    "Pipeline": "compilers.backends",
    "Verdict": "compilers.runtime.tasks",
    "check": "compilers.oracle",
    "cost": "graph.rules",
    "effects": "compilers.backends.running",
    "evaluate": "graph.reference",
    "fork": "wrappers",
    "generate": "graph.generators",
    "load": "compilers.loading",
    "load_library": "compilers.tuning.libraries",
    "parse": "graph.text",
    "random_inputs": "graph.reference",
    "rewrite": "agents.rewriting.graphs",
    "run": "compilers.backends.running",
    "save": "graph.text",
    "to_relay": "graph.text",
    "trace": "graph.tracing",
}
_LAYERS = ("agents", "benchmarks", "compilers", "envs", "fuzz", "graph", "wrappers")
__all__ = [*_HOMES, "register_task"]


def __getattr__(name: str) -> Any:
    if name in _LAYERS:
        return importlib.import_module(f"relay_gym.{name}")
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"relay_gym.{_HOMES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'relay_gym' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAYERS]


# Gymnasium takes a v1 to outdate its v0. Ours are different tasks, and both stay.
warnings.filterwarnings("ignore", ".*environment relay_gym/.* is out of date", DeprecationWarning)
