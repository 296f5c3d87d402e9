import itertools

import numpy as np
import pytest

import relay_gym
from relay_gym.graph.decompositions import DECOMPOSITIONS, decomposed


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_a_decomposition_computes_what_its_operator_does(name):
    generated = relay_gym.generate(opset=[name], max_ops=2, bounds={"dtypes": ["float64"]})
    for graph in (each.graph for each in itertools.islice(generated, 20)):
        simpler, inputs = decomposed(graph, [name]), relay_gym.random_inputs(graph)
        assert name not in {node.op for node in simpler.nodes}
        results = (relay_gym.evaluate(each, inputs) for each in (simpler, graph))
        for got, wanted in zip(*results, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-9, 1e-9, strict=True)
