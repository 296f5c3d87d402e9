"""`relay_gym.rewrite` and its command, on the graphs that users have."""

import math
import time

import numpy as np
import pytest

import relay_gym
from relay_gym.core.errors import UsageError
from relay_gym.graph.generators import generate_graph
from relay_gym.graph.rules import RULES, op, register_rule, tensor
from support import cli, cli_json, shared

rng = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


def arguments(graph):
    return [(v.kind, v.name, v.type, v.symbols) for v in graph.inputs + graph.parameters]


def assert_equivalent(after, before):
    inputs = relay_gym.random_inputs(before)
    assert arguments(after) == arguments(before)
    pairs = zip(relay_gym.evaluate(after, inputs), relay_gym.evaluate(before, inputs), strict=True)
    for got, wanted in pairs:
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def chain(dtype="float32"):
    shapes = (64, 64), (64, 64), (64, 2)
    return relay_gym.trace(lambda a, b, x: a @ b @ x, *(normal(*s, dtype=dtype) for s in shapes))


def mixed():
    """Weights, a shared node, several outputs, integers, and an operator without rules."""
    first, second = normal(32, 64), normal(64, 64)

    def program(tokens, ids, unused):
        hidden = tokens @ first @ second
        return np.cumsum(hidden.mean(0)), hidden[ids] * 2, ids + 1, tokens

    return relay_gym.trace(program, normal(100, 32), np.array([0, 1, 1]), normal(2))


@pytest.mark.parametrize("graph", [chain(), chain("float64"), mixed()])
def test_it_gains_and_keeps_the_arguments_and_the_results(graph):
    better = relay_gym.rewrite(graph, seconds=0.5)
    assert relay_gym.cost(better) < relay_gym.cost(graph) / 2
    assert_equivalent(better, graph)
    for new, old in zip(better.parameters, graph.parameters, strict=True):
        assert np.array_equal(new.data, old.data)


def test_nothing_to_gain_comes_back_unchanged():
    best = relay_gym.trace(lambda a, b, x: a @ (b @ x), normal(64, 64), normal(64, 64), normal(64))
    idle = relay_gym.trace(lambda x: x, normal(2))
    for graph in (best, idle, chain("float16"), chain("int32")):
        assert relay_gym.rewrite(graph, seconds=0.2) is graph


@pytest.mark.parametrize("opset", ["common", "all-v1"])
def test_generated_graphs_keep_their_results(opset):
    for seed in range(100, 110):
        graph = generate_graph("constrained", seed, opset)
        better = relay_gym.rewrite(graph, seconds=0.05)
        assert better is graph or relay_gym.cost(better) < relay_gym.cost(graph)
        assert_equivalent(better, graph)


@pytest.mark.parametrize("seconds", [-1, math.nan, math.inf, "5"])
def test_bad_seconds_are_refused(seconds):
    with pytest.raises(UsageError, match="seconds must be"):
        relay_gym.rewrite(chain(), seconds)


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
def test_a_thousand_operators_stay_within_the_time(wide):
    b = relay_gym.GraphBuilder()
    x = last = b.input("x", (64, 16))
    for n in range(250):
        for name in "vw":
            taken = x if wide and name == "v" else last
            last = b.call("nn.dense", taken, b.parameter(f"{name}{n}", (16, 16)))
        last = b.call("tanh", b.call("multiply", last, b.constant(0.1)))
    graph, start = b.build(), time.process_time()
    better = relay_gym.rewrite(graph, seconds=1)
    assert time.process_time() - start < 2.5
    assert better is graph or relay_gym.cost(better) < relay_gym.cost(graph)
    assert_equivalent(better, graph)


def test_the_command_writes_checks_and_draws(tmp_path):
    relay_gym.save(graph := mixed(), tmp_path / "model.relay")
    command = "rewrite", "model.relay", "--seconds", 0.5, "--out", "better.relay"
    [record] = cli_json(*command, "--draw", "pictures", cwd=tmp_path)
    better = relay_gym.load(tmp_path / "better.relay")
    assert record["verdict"] == "ok" and record["rules"]
    assert record["cost_before"] == relay_gym.cost(graph) > 2 * record["cost_after"]
    assert record["cost_after"] == relay_gym.cost(better)
    assert_equivalent(better, graph)
    assert relay_gym.check(better).verdict == "ok"
    assert {path.name for path in (tmp_path / "pictures").iterdir()} == {"before.png", "after.png"}
    assert "x associate products" in cli(*command, "--draw", "pictures", cwd=tmp_path).stdout


def test_the_command_replaces_nothing_of_the_users(tmp_path):
    relay_gym.save(chain(), tmp_path / "model.relay")
    for name in ("notes.relay", "before.png"):
        (tmp_path / name).write_text("mine")
    for options in ("--out", "model.relay"), ("--out", "notes.relay"), ("--draw", "."):
        cli("rewrite", "model.relay", *options, cwd=tmp_path, status=2)
    assert "missing.relay" in cli("rewrite", "missing.relay", cwd=tmp_path, status=2).stderr
    assert (tmp_path / "notes.relay").read_text() == (tmp_path / "before.png").read_text() == "mine"


def test_the_check_catches_a_false_rule(tmp_path):
    relay_gym.save(relay_gym.trace(lambda x: np.tanh(np.tanh(x)), normal(8)), tmp_path / "a.relay")
    a, tanh = tensor("a"), op("tanh")
    register_rule("false", tanh(tanh(a)), tanh(a))
    try:
        [record] = cli_json("rewrite", "a.relay", "--out", "b.relay", cwd=tmp_path, status=1)
    finally:
        RULES.unregister("false")
    assert record["verdict"] == "wrong-result" and not (tmp_path / "b.relay").exists()


@pytest.mark.slow
def test_published_models_keep_their_results():
    for path in sorted(shared("relay/models").glob("*.relay")):
        [record] = cli_json("rewrite", path, "--seconds", 1)
        assert record["verdict"] == "ok" and record["cost_after"] <= record["cost_before"], path
