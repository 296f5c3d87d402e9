import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest

import relay_gym
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.generators import generate_graph
from relay_gym.graph.networks import to_networkx
from relay_gym.graph.picture import MAX_DRAWN, draw, to_rgb


def layer(name="x", alpha=0.1, bias=1.0, weight=1.0):
    builder = GraphBuilder()
    x = builder.input(name, (2, 3))
    y = builder.call("nn.dense", x, builder.parameter("w", (4, 3), data=np.full((4, 3), weight)))
    builder.call("nn.leaky_relu", builder.call("add", y, builder.constant(bias)), alpha=alpha)
    return builder.build()


def test_the_structural_hash_sees_the_program_and_not_names_or_weights():
    assert layer() == layer(name="data") == layer(weight=2.0)
    assert len({layer(), layer(alpha=0.2), layer(bias=2.0)}) == 3
    assert len({g.content_hash for g in (layer(), layer(name="data"), layer(weight=2.0))}) == 3


def test_the_hash_is_the_same_in_another_process():
    code = "from relay_gym.graph.generators import generate_graph\n"
    code += "print(generate_graph('constrained', 3).structural_hash)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == generate_graph("constrained", 3).structural_hash


def test_a_graph_cannot_be_changed_and_can_be_pickled():
    graph = layer()
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes = ()
    with pytest.raises(TypeError):
        graph.nodes[-1].attrs["alpha"] = 1
    with pytest.raises(ValueError, match="read-only"):
        graph.parameters[0].data[0] = 0
    assert pickle.loads(pickle.dumps(graph)).content_hash == graph.content_hash


def test_evaluate_uses_stored_weights_unless_they_are_replaced():
    x = np.ones((2, 3))
    [result] = relay_gym.evaluate(layer(), {"x": x})
    assert (result.dtype, result.tolist()) == ("float32", [[4.0] * 4] * 2)
    assert relay_gym.evaluate(layer(), {"x": x, "w": np.zeros((4, 3))})[0].max() == 1


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "'x' of type Tensor.* is missing"),
        ({"x": np.ones((3, 2))}, r"shape \(3, 2\), not \(2, 3\)"),
        ({"x": np.ones((2, 3)), "y": 1}, "unknown input 'y'"),
        ({"x": "text"}, "not float32"),
        ([np.ones((2, 3))], "must be a dict"),
        (np.ones((2, 3)), "must be a dict"),
    ],
)
def test_bad_inputs_are_named(inputs, cause):
    with pytest.raises(relay_gym.Error, match=cause):
        relay_gym.evaluate(layer(), inputs)


def test_an_absurd_size_is_refused_before_anything_is_allocated():
    builder = GraphBuilder()
    builder.call("nn.relu", builder.parameter("w", (10**6, 10**6)))
    with pytest.raises(relay_gym.Error, match="limit"):
        relay_gym.evaluate(builder.build())


def test_the_builder_refuses_a_value_of_another_graph():
    with pytest.raises(relay_gym.Error, match="not a value of this graph"):
        GraphBuilder().call("nn.relu", layer().outputs[0])


def test_networkx_sees_every_use():
    network = to_networkx(layer())
    assert (len(network), network.number_of_edges()) == (6, 5)
    assert network.nodes[layer().outputs[0].id]["op"] == "nn.leaky_relu"


def test_pictures_show_names_as_text_and_stay_bounded():
    assert r"%$\bad$" in draw(layer(name=r"$\bad$")).axes[0].texts[0].get_text()
    assert to_rgb(layer(name=r"$\bad$")).std() > 0
    assert layer()._repr_png_().startswith(b"\x89PNG")
    builder = GraphBuilder()
    x = builder.input("x", (1,))
    for _ in range(1000):
        x = builder.call("nn.relu", x)
    assert len(draw(builder.build()).axes[0].texts) == MAX_DRAWN + 1


def test_made_up_data_scales_wide_weights_and_nothing_else():
    builder = GraphBuilder()
    builder.call("nn.dense", builder.input("x", (100, 400)), builder.input("w", (100, 400)))
    data = relay_gym.random_inputs(builder.build())
    assert data["x"].std() == pytest.approx(20 * data["w"].std(), rel=0.05)
    assert data["x"].std() > 0.5
