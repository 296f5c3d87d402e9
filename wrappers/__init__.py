"""Benchmark order, forking and vector environments."""

from relay_gym.wrappers.base import Wrapper
from relay_gym.wrappers.benchmark_order import (
    BenchmarksExhausted,
    CycleOverBenchmarks,
    CycleOverBenchmarksIterator,
    IterateOverBenchmarks,
    RandomOrderBenchmarks,
)
from relay_gym.wrappers.compilergym import FromCompilerGym, ToCompilerGym, import_compiler_gym
from relay_gym.wrappers.forking import fork
from relay_gym.wrappers.graphs import GraphObservation, to_pyg
from relay_gym.wrappers.stepping import ActionSubset, ForkOnStep, ValidateBenchmarkAfterEveryStep
from relay_gym.wrappers.text import TextInterface
from relay_gym.wrappers.transition_log import SynchronousSqliteLogger
from relay_gym.wrappers.vector import make_vec_env, make_vector_env

__all__ = [
    "ActionSubset",
    "BenchmarksExhausted",
    "CycleOverBenchmarks",
    "CycleOverBenchmarksIterator",
    "ForkOnStep",
    "FromCompilerGym",
    "GraphObservation",
    "IterateOverBenchmarks",
    "RandomOrderBenchmarks",
    "SynchronousSqliteLogger",
    "TextInterface",
    "ToCompilerGym",
    "ValidateBenchmarkAfterEveryStep",
    "Wrapper",
    "fork",
    "import_compiler_gym",
    "make_vec_env",
    "make_vector_env",
    "to_pyg",
]
