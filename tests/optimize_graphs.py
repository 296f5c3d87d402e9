"""Small graphs for the tests of `Optimize-v0`, with weights that have values."""

import numpy as np

from relay_gym.graph.builder import GraphBuilder


class Network(GraphBuilder):
    def weight(self, *shape, positive=False):
        number = self.weights = getattr(self, "weights", 0) + 1
        data = np.random.default_rng(number).uniform(0.5 if positive else -0.5, 1, shape)
        return self.parameter(f"w{number}", shape, "float32", data.astype("float32"))

    def convolve(self, x, channels, size, groups=1, strides=1):
        weight = self.weight(channels, x.shape[1] // groups, size, size)
        attrs = {"padding": (size // 2,) * 4, "groups": groups, "strides": (strides, strides)}
        return self.call("nn.conv2d", x, weight, **attrs)

    def normalize(self, x):
        weights = [self.weight(x.shape[1], positive=True) for _ in range(4)]
        return self.add("nn.batch_norm", x, *weights)[0]


def dense(rows=13, terms=32, columns=40):
    net = Network()
    product = net.call("nn.dense", net.input("x", (rows, terms)), net.weight(columns, terms))
    net.call("nn.relu", product)
    return net.build()


def convolutions():
    """A convolution with a batch norm, a depthwise one, and a pool."""
    net = Network()
    x = net.call("nn.relu", net.normalize(net.convolve(net.input("x", (1, 8, 9, 11)), 16, 3)))
    x = net.convolve(x, 16, 3, groups=16)
    net.call("nn.max_pool2d", x, pool_size=(3, 3), strides=(2, 2), padding=(1, 1, 1, 1))
    return net.build()


def attention():
    """A batch matmul of two inputs, a softmax and a sum, with no size that a vector divides."""
    net = Network()
    scores = net.call(
        "nn.batch_matmul",
        net.input("q", (3, 13, 10)),
        net.input("k", (3, 19, 10)),
        transpose_b=True,
    )
    net.call("sum", net.call("nn.softmax", scores), axis=(1,))
    return net.build()


def play(env, choose):
    """The rewards and infos of the rest of an episode. `choose` maps the env to an action."""
    rewards, infos, over = [], [], False
    while not over:
        observation, reward, over, _, info = env.step(choose(env))
        assert observation in env.observation_space
        rewards.append(reward)
        infos.append(info)
    return rewards, infos


def advised(env):
    return int(env.advice().argmax())


def unchanged(env):
    return 0
