"""A prepared graph is valid, and means what the user's does."""

import itertools

import numpy as np

import relay_gym
from relay_gym.compilers.oracle.arguments import choose_arguments
from relay_gym.compilers.oracle.comparison import Expectation
from relay_gym.compilers.tuning.preparing import prepared


def test_generated_graphs_keep_their_meaning():
    changed = 0
    for sample in itertools.islice(relay_gym.generate(opset="all-v1", max_ops=5, seed=0), 300):
        graph, demands = prepared(sample.graph)
        if graph is sample.graph:
            continue
        changed += 1
        assert prepared(graph, centring=False, guarding=False).graph is graph
        assert relay_gym.parse(relay_gym.to_relay(graph)).outputs[0].type == graph.outputs[0].type
        arguments, count = choose_arguments(sample.graph), len(sample.graph.outputs)
        outputs = relay_gym.evaluate(graph, arguments)
        assert len(outputs) == count + len(demands)
        if all(map(np.all, outputs[count:])):
            verdict, message = Expectation(sample.graph, arguments).judge(outputs[:count])
            assert not verdict.is_fault, (message, relay_gym.to_relay(sample.graph))
    assert changed > 20
