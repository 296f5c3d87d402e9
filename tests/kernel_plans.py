"""Small programs, their plans in Optimize-v2, and what those give on chosen data."""

import math

import numpy as np

from relay_gym.compilers.backends import PlanRunner
from relay_gym.compilers.tuning.measurer import Measurer, find_machine
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace
from relay_gym.graph.builder import GraphBuilder


class Program(GraphBuilder):
    def x(self, *shape, dtype="float32"):
        return self.input(f"x{len(self.values)}", shape, dtype)

    def w(self, *shape):
        rng = np.random.default_rng(len(self.values))
        return self.constant(rng.standard_normal(shape, np.float32) / math.prod(shape[1:]) ** 0.5)

    def bytes(self, *shape):
        return self.constant(np.random.default_rng(0).integers(-128, 128, shape), "int8")

    def real(self, x, scale=0.03, zero=0, axis=-1):
        encoding = self.constant(scale, "float32"), self.constant(zero)
        return self.call("qnn.dequantize", x, *encoding, axis=axis)

    def image(self, *shape):
        """One that can have its channels last."""
        op, taps = f"nn.conv{len(shape) - 2}d", [1] * (len(shape) - 2)
        return self.call(op, self.x(shape[0], 3, *shape[2:]), self.w(shape[1], 3, *taps))

    def places(self, size, *shape):
        return self.constant(np.random.default_rng(0).integers(size, size=shape))

    def scatter(self, x, places, how, axis=0):
        updates = self.call("tanh", self.x(*places.shape))
        return self.call("scatter_elements", x, places, updates, axis=axis, reduction=how)

    def attention(self, masking, length=40):
        q, k, v = (self.x(2, length, 12) for _ in range(3))
        scores = masking(self.call("nn.batch_matmul", q, k, transpose_b=True))
        return self.call("matmul", self.call("nn.softmax", scores), v)

    def causal(self, scores):
        visible = self.constant(np.tri(scores.shape[-1], dtype=bool))
        return self.call("where", visible, scores, self.constant(-math.inf))

    def gated(self, x):
        gate, up = (self.call("nn.dense", x, self.w(40, x.shape[-1])) for _ in range(2))
        hidden = self.call("multiply", self.call("nn.silu", gate), up)
        return self.call("nn.dense", hidden, self.w(24, 40))


def graph_of(write):
    builder = Program()
    return builder.build([write(builder)])


def start(graph, threads=1, exact=False):
    space = ProgramSpace(graph, "relax", find_machine("native", threads), (), exact)
    return State(Measurer(space))


def run(state, *arrays):
    program = state.space.program(state.plan)
    return state.space.ask(PlanRunner.run, *program, arrays).unwrap()["outputs"]
