"""`optimize` rewrites first, and keeps only what is right for the original and faster."""

import numpy as np
import optimize_graphs as graphs
import pytest

import relay_gym
from relay_gym.benchmarks import get_benchmark
from relay_gym.commands.optimize import programs, searching
from relay_gym.envs.replay import replay
from relay_gym.envs.state import load_states
from relay_gym.graph.rules import RULES, op, register_rule, tensor
from relay_gym.graph.sizes import static
from support import cli_json


@pytest.fixture
def optimize(tmp_path):
    def run(graph, *options):
        relay_gym.save(graph, tmp_path / "a.relay")
        words = "optimize", "a.relay", "--seconds=0", "--threads=1", "--out=out", *options
        return cli_json(*words, cwd=tmp_path), relay_gym.load_library(tmp_path / "out")

    return run


def mean_of_a_layer():
    net = graphs.Network()
    x = net.input("x", (256, 256), symbols=("n", ""))
    net.call("mean", net.call("nn.dense", x, net.weight(512, 256)), axis=0)
    return net.build()


def program_of(graph):
    return programs.Program("", {}, graph, ())


def test_a_rewritten_library_is_faster_and_right_and_its_folder_replays(optimize, tmp_path):
    [exact], _ = optimize(graph := mean_of_a_layer(), "--dim=n=256", "--exact")
    said, model = optimize(graph, "--dim=n=256,128")
    assert not exact["rewrites"] and all(each["rewrites"] for each in said)
    assert said[0]["best_ms"] < exact["best_ms"] / 2
    assert said[0]["baseline_ms"] > exact["baseline_ms"] / 5  # It is the original's.
    x = np.random.default_rng(0).standard_normal((128, 256))
    np.testing.assert_allclose(model(x)[0], relay_gym.evaluate(graph, {"x": x})[0], atol=1e-4)
    assert replay(load_states(tmp_path / "out/actions.jsonl")[0], tolerance=1e9).reproduced


def test_a_wrong_rule_does_not_reach_the_library(optimize, request):
    request.addfinalizer(lambda: RULES.unregister("wrong"))
    a, b = tensor("a"), tensor("b")
    register_rule("wrong", op("tanh")(a @ b), lambda a: a)
    net = graphs.Network()
    net.call("tanh", net.call("nn.dense", net.input("x", (64, 64)), weight := net.weight(64, 64)))
    assert programs.cheaper(program_of(net.build()), 1, 0).rewrites == {"wrong": 1}
    [said], model = optimize(net.build())
    assert not said["rewrites"]
    np.testing.assert_allclose(model(np.eye(64))[0], np.tanh(weight.data.T), atol=1e-5)


def test_a_rewrite_that_measures_slower_is_dropped(optimize, monkeypatch):
    slow = mean_of_a_layer()
    offer = programs.Program("", {}, static(slow), (), None, {"back": 1})
    monkeypatch.setattr(searching, "cheaper", lambda *_: offer)
    [said], _ = optimize(relay_gym.rewrite(slow, seconds=1), "--dim=n=256")
    assert said["verdict"] == "ok" and not said["rewrites"]


def test_a_network_with_nothing_to_gain_is_not_compiled_twice():
    assert not programs.cheaper(program_of(get_benchmark("benchmark://models-v0/unet").graph), 1, 0)


def test_work_on_weights_without_values_is_not_free():
    def chain(**data):
        net = graphs.Network()
        first, second = (net.parameter(name, (256, 256), **data) for name in "vw")
        net.call("matmul", net.call("matmul", net.input("x", (8, 256)), first), second)
        return program_of(net.build())

    assert programs.cheaper(chain(data=np.ones((256, 256))), 1, 0)
    assert not programs.cheaper(chain(), 1, 0)
