import subprocess
import sys

import numpy as np
import pytest

from relay_gym.benchmarks import SPLITS, get_dataset
from relay_gym.compilers.oracle.arguments import choose_arguments
from relay_gym.graph.reference import evaluate

PROGRAMS = get_dataset("programs-v0")


def family(benchmark):
    return benchmark.uri.rpartition("/")[2].rpartition("-")[0]


def test_programs_are_whole_and_no_held_out_one_is_met_twice():
    shapes = {}
    for split in SPLITS:
        shapes[split] = []
        for benchmark in PROGRAMS.split(split):
            graph = benchmark.graph
            assert 3 <= len(graph.nodes) <= 30, benchmark
            assert all(value.data is not None for value in graph.parameters), benchmark
            shapes[split].append(graph.structural_hash)
    assert [len(shapes[split]) for split in SPLITS] == [600, 16, 16]
    assert len({*shapes["valid"], *shapes["test"]} - {*shapes["train"]}) == 32


def test_only_generated_programs_are_in_two_splits():
    train, valid, test = ({*map(family, PROGRAMS.split(split))} for split in SPLITS)
    assert train & valid == train & test == valid & test == {"generated"}


@pytest.mark.parametrize("index", range(0, 21, 4))
def test_results_are_finite_and_not_trivial(index):
    graph = PROGRAMS.split("train")[index].graph
    for output in evaluate(graph, choose_arguments(graph)):
        assert np.isfinite(output).all() and np.ptp(output) > 0


@pytest.mark.slow
def test_drawing_a_program_loads_no_pytorch():
    code = "import sys, relay_gym.benchmarks as b; b.get_dataset('programs-v0')[0].graph;"
    subprocess.run([sys.executable, "-c", f"{code} assert 'torch' not in sys.modules"], check=True)
