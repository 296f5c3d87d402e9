"""Optimize-v2, its estimated reward, its text form and its agents."""

import hashlib
import itertools
import json
import math

import gymnasium
import numpy as np
import optimize_graphs as graphs
import pytest
from gymnasium.utils.env_checker import check_env

import relay_gym
from relay_gym.agents import load_agent
from relay_gym.agents.scoring import score
from relay_gym.agents.tuning import tune
from relay_gym.agents.tuning.search import guide_of
from relay_gym.agents.tuning.wishes import edge_changes, episode
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.backends.plans import Plan
from relay_gym.compilers.runtime.calls import counted_calls
from relay_gym.compilers.tuning.state import State
from relay_gym.compilers.tuning.tiled.program_space import ProgramSpace
from relay_gym.envs.optimize.env import FAULT_REWARD
from relay_gym.envs.optimize.estimates import Work, estimate
from relay_gym.envs.optimize.records import RECORDS
from relay_gym.envs.optimize.replies import TEXT, actions_of
from relay_gym.envs.replay import replay
from support import cli_json

SHARED = relay_gym.parse("""
def @main(%x: Tensor[(256, 256), float32]) {
  %0 = add(%x, %x);
  %1 = sum(%0, axis=[0], keepdims=True);
  %2 = multiply(%0, %0);
  (%1, tanh(%2))
}""")


def started(benchmark=None, seed=0, **options):
    options = {"threads": 1, "reward": "model", **options}
    env = gymnasium.make("relay_gym/Optimize-v2", benchmark=benchmark, **options)
    env.reset(seed=seed)
    return env


def at_random(seed):
    rng = np.random.default_rng(seed)
    return lambda env: rng.choice(np.flatnonzero(env.action_masks()))


def storing(state):
    return [1, 0] if state.phase == "edge" else state.heuristic()


def test_its_actions_and_programs_are_pinned():
    env = started()
    shapes = {name: space.shape for name, space in env.observation_space.items()}
    held_out = [each.graph.structural_hash for each in get_dataset("programs-v0/test")]
    facts = env.action_names, shapes, [*get_dataset("programs-v0").benchmark_uris()], held_out
    assert hashlib.sha256(repr(facts).encode()).hexdigest()[:12] == "099a7e47ae8f"


@pytest.mark.slow
def test_gymnasium_accepts_it():
    check_env(started(), skip_render_check=True)


def test_the_seed_draws_a_program_of_the_split_and_a_benchmark_stays():
    env = started()
    drawn = [env.reset(seed=seed)[1]["program"] for seed in (1, 2, 1)] + [env.reset()[1]["program"]]
    assert drawn[0] == drawn[2] and len({*drawn}) == 3
    assert all(uri in get_dataset("programs-v0/train") for uri in drawn)
    held_out = started(split="valid").reset()[1]["program"]
    assert held_out in get_dataset("programs-v0/valid")
    env.reset(benchmark=held_out)
    assert env.reset(seed=5)[1]["program"] == held_out


@pytest.mark.parametrize("seed", range(4))
def test_the_model_asks_no_worker_and_its_episodes_replay(seed):
    started()
    with counted_calls() as calls:
        env, dense = started(seed=seed), started(seed=seed, dense=True)
        rewards, infos = graphs.play(env, at_random(seed))
        assert sum(graphs.play(dense, at_random(seed))[0]) == pytest.approx(rewards[-1])
        assert replay(env.state).reproduced
    assert calls.count == 0 and not any(rewards[:-1])
    assert rewards[-1] == pytest.approx(math.log2(infos[-1]["model"])) and rewards[-1] < 0


def test_the_heuristic_is_the_baseline():
    assert sum(graphs.play(started(), graphs.advised)[0]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "default"}, "needs the baseline heuristic"),
        ({"reward": "model,memory"}, "stands alone"),
        ({"split": "dev"}, "unknown split"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(relay_gym.Error, match=message):
        started(**options)


def test_each_test_program_has_a_best_known_plan_that_plays_to_its_end():
    records = json.loads(RECORDS.read_text())
    known, target = records["programs"], f"llvm -mcpu={records['mcpu']}"
    assert [*known] == [*get_dataset("programs-v0/test").benchmark_uris()]
    for uri, record in known.items():
        env = started(uri, reward="speedup", target=target)
        info, state = env.reset()[1], env.draft
        assert info["best_speedup"] == pytest.approx(2 ** info["best_known"]) == record["speedup"]
        for name in record["actions"].split():
            [action] = [each for each in state.options if str(each) == name]
            state = state.choose(action)
        assert state.phase == "done"
    assert "best_known" not in started(uri).reset()[1]


def test_older_versions_have_no_model():
    with pytest.raises(relay_gym.Error, match="unknown reward 'model'"):
        gymnasium.make("relay_gym/Optimize-v1", reward="model")


def test_the_model_charges_for_memory_traffic_calls_and_exact_functions():
    start = started(SHARED).draft
    fast = Plan(uses=frozenset({"fast_math"}))
    fused, stored, exact = (
        estimate(start.space, episode(start, wish, guide).plan)
        for wish, guide in [(fast, State.heuristic), (fast, storing), (Plan(), State.heuristic)]
    )
    assert 1e-5 < fused < 1e-3 and stored > 1.1 * fused and exact > 1.5 * fused


def test_an_observation_tells_what_an_edge_means_and_not_what_the_rules_would_do(monkeypatch):
    env = started(SHARED)
    monkeypatch.setattr(ProgramSpace, "scores", None)
    seen = env.multistep([0, env.action_names.index("edge:fuse")])[0]
    assert [*env.action_meanings().values()] == ["keep", "edge:recompute"]
    assert "Store %0 (add of 256x256)" in env.scene().question
    assert (seen["pending"].tolist(), seen["groups"][:5].tolist()) == ([1], [0, 2, 4, 4, 0])
    assert np.rint(2 ** (10 * seen["value"][:3]) - 1).tolist() == [256 * 256, 2, 2]
    growth = Work(*np.rint(2 ** (10 * seen["readers"][2]) - 1))
    assert growth == Work(steps=2)
    assert env.observe("tir") == ""


def test_every_choice_of_edges_gives_a_right_program_with_its_own_number_of_kernels():
    kernels = []
    for choices in itertools.product(["keep", "edge:fuse"], ["keep", "edge:recompute"]):
        env = started(SHARED, reward="kernels")
        env.multistep(map(env.action_names.index, ["keep", *choices]))
        info = graphs.play(env, graphs.advised)[1][-1]
        assert info["verdict"] == "ok"
        kernels.append(info["kernels"])
    assert kernels == [4, 3, 3, 2]


@pytest.mark.parametrize("seed", range(6))
def test_any_plan_reads_back(seed):
    env = started(seed=seed)
    start = again = env.draft
    graphs.play(env, at_random(seed))
    for action in actions_of(start, TEXT.answer(env)):
        again = again.choose(action)
    assert again.plan == env.draft.plan


def test_what_a_reply_leaves_out_follows_the_rules():
    env = started(SHARED)
    prompt, head = TEXT.prompt(env), "passes: none\nuses: fast_math\n"
    assert "stored: " in prompt and "%2 = multiply(%0, %0)" in prompt
    assert TEXT.grade(env, head).reward == 0
    both = TEXT.grade(env, f"{head}stored: %0, %2")
    assert FAULT_REWARD < both.reward < 0 and "model_ms" in both.reason
    assert TEXT.grade(env, f"{head}Stored: 2 0") == both
    assert TEXT.grade(env, f"{head}stored: %9").reason == "%9 cannot be stored. There are %0 to %3"


def test_changes_to_edges_come_in_the_order_of_their_estimates():
    start, wish = started(SHARED).draft, Plan(uses=frozenset({"fast_math"}))
    ratios, changes = zip(*edge_changes(start, wish, storing), strict=True)
    assert ratios[0] <= ratios[1] and ratios[0] < 1
    assert {change(wish).edges for change in changes} == {(("%2", "fuse"),), (("%0", "recompute"),)}
    assert edge_changes(start, wish, storing, lambda: False) == []


def test_the_agents_are_scored_in_order():
    agents, options = ["random", "heuristic", "search"], {"reward": "model", "threads": 1}
    random, heuristic, search = score("Optimize", agents, 1, split="valid", options=options)
    assert random.mean_return < heuristic.mean_return == 0 < search.mean_return
    assert search.compiler_calls == 0


@pytest.mark.parametrize("name", ["heuristic", "pretrained"])
def test_an_agent_plays_the_plan_that_it_guides_to_and_measures_nothing(name):
    env = started("programs-v0/feed-forward-0")
    agent = load_agent(name, env)
    with counted_calls() as calls:
        expected = env.draft.follow(guide_of(agent, env)).plan
        graphs.play(env, lambda env: agent(None, env.action_masks()))
    assert env.draft.plan == expected and calls.count == 0


@pytest.mark.slow
def test_the_search_fuses_what_a_poor_guide_stores():
    env, reports = started(SHARED, reward="speedup"), []
    best = tune(env, 600, storing, report=reports.append, stop=lambda: len(reports) > 5)
    assert {choice for _, choice in best.draft.plan.edges} != {"store"}
    assert best.episode_reward > -1 and best.validate() is None


@pytest.mark.slow
def test_a_run_on_the_model_is_trained_collected_and_replayed(tmp_path):
    common = "--env", "Optimize", "--set", "threads=1", "--episodes", 2
    [results] = cli_json("train", *common, "--steps", 1, "--envs", 2, "--out", "run", cwd=tmp_path)
    assert results["env"] == "relay_gym/Optimize-v2"
    assert results["mean_return"] > results["baseline_return"]
    assert all(row["reproduced"] for row in cli_json("replay", "run/episodes.jsonl", cwd=tmp_path))
    [measured] = cli_json("score", *common, "--agent", "run", cwd=tmp_path)
    assert measured["compiler_calls"] > 0 and measured["mean_return"] > FAULT_REWARD / 2
    more = "--set", "reward=model", "--agent", "pretrained", "--out", "set"
    assert cli_json("collect", *common, *more, cwd=tmp_path)[0]["episodes"] == 2
