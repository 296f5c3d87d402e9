"""Plans of Optimize-v2, and what their programs give on chosen data."""

from relay_gym.compilers.backends import PlanRunner
from relay_gym.compilers.tuning.measurer import Measurer, find_machine
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace


def start(graph, threads=1, exact=False):
    space = ProgramSpace(graph, "relax", find_machine("native", threads), (), exact)
    return State(Measurer(space))


def run(state, *arrays):
    program = state.space.program(state.plan)
    return state.space.ask(PlanRunner.run, *program, arrays).unwrap()["outputs"]
