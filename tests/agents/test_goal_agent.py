import itertools
import json

import gymnasium
import numpy as np
import pytest

import relay_gym
from relay_gym.agents import load_agent
from relay_gym.agents.goals import pretrained, triggering
from relay_gym.agents.goals.lookahead import Lookahead
from relay_gym.agents.goals.sampling import GoalSampler
from relay_gym.agents.learning.networks import NetworkAgent
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.agents.scoring import score
from relay_gym.agents.training import train
from relay_gym.compilers.backends.relax import BACKEND, register_pass
from relay_gym.compilers.backends.running import compiler_text
from relay_gym.fuzz import run_campaign
from support import cli, cli_json

ID = "relay_gym/GraphBuild-v1"


@pytest.mark.slow
def test_the_pretrained_agent_solves_most_goals_with_either_reward():
    [dense] = score(ID, ["pretrained"], 30, split="valid")
    [sparse] = score(ID, ["pretrained"], 15, split="valid", options={"reward": "success"})
    assert dense.success_rate >= 0.85 and sparse.success_rate >= 0.75
    assert pretrained.WEIGHTS.stat().st_size < 3e6


@pytest.mark.slow
def test_the_pretrained_agent_meets_long_goals_within_its_calls():
    [row] = score(ID, ["pretrained"], 4, split="valid", options={"level": 8})
    assert row.success_rate >= 0.5 and row.share_met > 0.85
    assert row.compiler_calls <= pretrained.CALLS + 8


@pytest.mark.slow
def test_the_network_fails_when_it_is_shown_another_goal():
    env, other = gymnasium.make(ID, split="valid"), gymnasium.make(ID)
    agent, solved = NetworkAgent(pretrained.network()), 0
    for seed in range(40):
        (seen, _), (wrong, _) = env.reset(seed=seed), other.reset(seed=seed)
        while env.choice:
            seen, _, _, _, info = env.step(
                agent(seen | {"goal": wrong["goal"]}, env.action_masks())
            )
        solved += info["success"]
    assert solved <= 4


def test_one_pretrained_agent_plays_episodes_in_turns():
    envs = [gymnasium.make(ID, level="easy") for _ in range(6)]
    agent = load_agent("pretrained", envs[0])
    seen = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    while any(env.choice for env in envs):
        seen = [e.step(agent(s, e.action_masks()))[0] for e, s in zip(envs, seen, strict=True)]
    assert sum(env.episode_reward for env in envs) >= 5


def test_the_pretrained_agent_refuses_other_actions():
    with pytest.raises(relay_gym.Error, match="knows only the opset all-v1"):
        load_agent("pretrained", gymnasium.make(ID, opset="common"))


@pytest.mark.slow
def test_training_learns_resumes_and_ends_with_the_table(tmp_path):
    train(Settings.of(ID, steps=24_000, n_envs=32, options={"level": "easy"}), tmp_path / "run")
    [results] = cli_json("train", "--out", tmp_path / "run", "--steps", 27_000, "--episodes", 10)
    random, *_, ours = results["scores"]
    assert results["steps"] >= 27_000 and ours["agent"] == str(tmp_path / "run")
    assert results["success_rate"] >= max(0.6, random["success_rate"] + 0.3)
    states = (tmp_path / "run/episodes.jsonl").read_text().splitlines()
    assert json.loads(states[0])["settings"]["split"] == "test"
    assert isinstance(load_agent(tmp_path / "run", gymnasium.make(ID, level="easy")), Lookahead)
    assert ours["compiler_calls"] <= 1


@pytest.mark.slow
def test_pretraining_makes_a_folder_that_plays(tmp_path):
    pretrained.pretrain(tmp_path, lambda done, line: None, steps=14_000)
    with np.load(tmp_path / "weights.npz") as saved, np.load(pretrained.WEIGHTS) as shipped:
        assert {*saved} == {*shipped}
        for name, weight in load_policy(tmp_path / "run").network.named_parameters():
            if not name.startswith("predictor"):
                np.testing.assert_allclose(saved[name], weight.detach(), rtol=1e-3, atol=1e-6)
    [row] = score(ID, [tmp_path], 4, split="valid", options={"level": "easy"})
    assert row.success_rate >= 0.75


def test_generate_writes_distinct_programs_on_which_the_passes_fire(tmp_path):
    passes = ["ExpandMatmulOfSum", "FastMathTransform", "EliminateCommonSubexpr"]
    [results] = cli_json("generate", "--trigger", ",".join(passes), "-n", 12, "--out", tmp_path)
    graphs = [relay_gym.load(path) for path in tmp_path.glob("*.relay")]
    assert results["pass_rate"] == 1 and len({graph.structural_hash for graph in graphs}) == 12
    assert len({node.op for graph in graphs for node in graph.nodes}) > 15
    for graph, name in itertools.product(graphs, passes):
        assert compiler_text(graph, passes=[name]) != compiler_text(graph)
    assert "FuseOps" in cli("generate", "--trigger", "FuseOp", status=2).stderr


def merge_relus(module):
    from tvm import relax
    from tvm.relax.dpl import is_op, rewrite_call, wildcard

    inner = is_op("relax.nn.relu")(wildcard())
    twice = is_op("relax.nn.relu")(inner)
    main = rewrite_call(twice, lambda _, found: found[inner], module["main"])
    return relax.transform.DeadCodeElimination()(type(module)({"main": main}))


@pytest.mark.slow
def test_search_triggers_a_users_pass_beside_a_known_one(request):
    request.addfinalizer(BACKEND.user_passes.clear)
    register_pass("MergeRelus", merge_relus)
    passes = ["MergeRelus", "FastMathTransform"]
    for graph in itertools.islice(triggering.trigger(passes), 5):
        assert {name for name, _ in relay_gym.effects(graph, passes=passes)} == {*passes}


def test_a_pass_that_never_fires_ends_the_search(request, monkeypatch):
    request.addfinalizer(BACKEND.user_passes.clear)
    register_pass("Idle", lambda module: module)
    monkeypatch.setattr(triggering, "PATIENCE", 50)
    with pytest.raises(relay_gym.Error, match="none on which Idle rewrote"):
        next(triggering.trigger(["Idle"], max_ops=4))


@pytest.mark.slow
def test_a_campaign_asks_the_agent_for_many_passes(tmp_path):
    sampler, passes = GoalSampler(pretrained.network()), gymnasium.make(ID).goal_passes
    fired = {name for seed in range(48) for name, _ in relay_gym.effects(sampler.sample(seed)[0])}
    assert len(fired) >= len(passes) - 2
    summary = run_campaign(tmp_path, graphs=2, policy="pretrained")
    assert summary.graphs == 2
