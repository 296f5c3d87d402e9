"""The agents of Rewrite-v0, and their training."""

import functools
import itertools
import random
import statistics

import gymnasium
import numpy as np
import pytest
import torch

import relay_gym
from relay_gym.agents.learning.networks import opinions
from relay_gym.agents.learning.weights import Weights
from relay_gym.agents.loading import load_agent
from relay_gym.agents.rewriting import learning, pretrained
from relay_gym.agents.rewriting.heuristic import optimized
from relay_gym.agents.rewriting.network import MoveNetwork, RewriteNetwork
from relay_gym.agents.scoring import score
from relay_gym.benchmarks.rewriting.generated import scramble
from relay_gym.graph.rules.converting import to_graph, to_program
from relay_gym.graph.rules.trail import Trail
from support import cli, cli_json

PROGRAM = "rewrite://natural-v0/portfolio-risk-0"


def traced(function, *shapes):
    return relay_gym.trace(function, *(np.ones(shape, np.float32) for shape in shapes))


@pytest.mark.parametrize("seed", range(4))
def test_the_heuristic_finds_the_best_order_of_a_chain(seed):
    shapes = list(itertools.pairwise(random.Random(seed).choices([8, 32, 64, 200], k=7)))

    def orders(factors):
        yield from factors if len(factors) == 1 else ()
        for at in range(1, len(factors)):
            yield from (a @ b for a in orders(factors[:at]) for b in orders(factors[at:]))

    program = to_program(traced(lambda *xs: functools.reduce(np.matmul, xs), *shapes))
    factors = [program.names[id_] for id_, node in program.nodes.items() if not node.src]

    def total(term):
        return term.cost + sum(map(total, term.src))

    overhead = program.cost - sum(node.cost for node in program.nodes.values())
    assert optimized(Trail(program)).program.cost == overhead + min(map(total, orders(factors)))


def test_the_heuristic_collects_like_terms_that_lie_far_apart():
    graph = traced(lambda a, b, c, d, e: a @ b + d + e + b + c + a @ c, *[(64, 64)] * 5)
    better = to_graph(optimized(Trail(to_program(graph))).program)
    assert sum("matmul" in node.op for node in better.nodes) == 1


@pytest.mark.parametrize("name", ["heuristic", "search", "pretrained"])
@pytest.mark.parametrize("options", [{}, {"rows": 3}, {"max_moves": 3}])
def test_an_agent_plays_allowed_actions_from_wherever_it_is_asked(name, options):
    env = gymnasium.make("relay_gym/Rewrite-v0", benchmark=PROGRAM, **options)
    agent, terminated = load_agent(name, env), False
    env.reset(seed=0)
    observation = env.step(np.flatnonzero(env.action_masks())[1])[0]
    while not terminated:
        observation, _, terminated, _, info = env.step(agent(observation, env.action_masks()))
        assert "masked_action" not in info
    assert env.episode_reward > (2 if "max_moves" in options else 4)


def test_the_scoreboard_shows_the_gap_to_the_best_known():
    agents = {name: name for name in ("random", "heuristic")}
    chance, heuristic = score("rewrite", agents, 2, split="test")
    assert chance.gap > heuristic.gap >= 0 and heuristic.records == 0


@pytest.mark.slow
def test_the_shipped_network_gains_more_than_an_untrained_one():
    starts = [optimized(Trail([*scramble("default", n)][-1][0])) for n in range(8, 100, 10)]

    def reached(network):
        found = (pretrained.guided(network, start, random.Random(0)) for start in starts)
        return statistics.geometric_mean(each.program.cost for each in found)

    torch.manual_seed(0)
    assert reached(pretrained.network()) < reached(MoveNetwork()) / 1.04


def test_the_network_gives_a_node_the_chance_of_its_moves_and_needs_none():
    env = gymnasium.make("relay_gym/Rewrite-v0")
    graphs = PROGRAM, traced(np.tanh, (2,))
    seen = [(env.reset(benchmark=graph)[0], env.action_masks()) for graph in graphs]
    network = RewriteNetwork(env.observation_space, env.action_space.n)
    chances = opinions(network, *zip(*seen, strict=True))[0].exp().detach().numpy()
    assert (chances[0][seen[0][1]] > 0.01).all() and chances[1][0] == 1
    assert opinions(network, *zip(seen[1], strict=True))[0][0, 0] == 0


@pytest.mark.slow
def test_pretraining_resumes_and_its_folder_plays(tmp_path, monkeypatch):
    monkeypatch.setattr(learning, "PROGRAMS", 1)
    monkeypatch.setattr(learning, "IMITATION_ROUNDS", 1)
    heard = []
    for rounds in (1, 2):
        monkeypatch.setattr(learning, "ROUNDS", rounds)
        learning.pretrain(tmp_path, lambda done, status: heard.append(done))
    assert heard == [1, 1] and Weights(tmp_path / "weights.npz")["rounds"] == 2
    [row] = score("rewrite", {"mine": tmp_path}, 1, options={"benchmark": PROGRAM})
    assert row.mean_return > 4


@pytest.mark.slow
def test_train_learns_to_beat_chance(tmp_path):
    options = "--env", "rewrite", "--steps", 8000, "--episodes", 6, "--out", tmp_path
    [results] = cli_json("train", *options)
    assert results["mean_return"] > results["baseline_return"] + 0.5


def test_collect_and_play_need_nothing_special(tmp_path):
    minari = pytest.importorskip("minari")
    options = "--env", "rewrite", "--set", f"benchmark={PROGRAM}"
    cli("collect", *options, "--agent", "heuristic", "--episodes", 1, "--out", tmp_path / "set-v0")
    [episode] = minari.MinariDataset(tmp_path / "set-v0/data")
    assert episode.rewards.sum() > 4
    assert "Choose a node" in cli("play", *options, input="quit\n").stdout
