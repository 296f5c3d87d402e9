import random

import gymnasium
import numpy as np
import pytest
from goal_rivals import rivals

import relay_gym
from relay_gym.agents import load_agent
from relay_gym.agents.baselines import SEARCH_CALLS
from relay_gym.agents.goals.counting import count_trees, tried, witnessed
from relay_gym.agents.goals.motifs import Draft, Fitter, Part
from relay_gym.agents.goals.reading import read_goal, read_graph
from relay_gym.agents.goals.rules import Forecast, replay
from relay_gym.agents.scoring import score
from relay_gym.compilers.backends.relax import BACKEND, register_pass
from relay_gym.compilers.runtime.calls import counted_calls
from relay_gym.envs.build.actions import Actions
from relay_gym.envs.build.witnesses import shipped
from relay_gym.graph.construction import Construction, get_vocabulary

ID = "relay_gym/GraphBuild-v1"


def play(env, agent, **start):
    """The last info, and the compiler calls."""
    observation, _ = env.reset(**start)
    with counted_calls() as calls:
        done = False
        while not done:
            mask = env.action_masks()
            action = agent(observation, mask)
            assert mask[action]
            observation, _, done, _, info = env.step(action)
    return info, calls.count


@pytest.mark.slow
def test_rivals_fail_where_the_heuristic_succeeds():
    others = rivals(lessons=100)
    echo = others.pop("wanted operators")
    uniform, *cheats = score(ID, {"random": "random", **others}, 30, split="valid")
    assert uniform.success_rate <= 0.05
    assert {each.agent: each.success_rate for each in cheats if each.success_rate > 0.1} == {}
    echo, heuristic = score(ID, {"echo": echo, "heuristic": "heuristic"}, 20, split="valid")
    assert heuristic.success_rate >= max(0.5, 1.5 * echo.success_rate)
    assert heuristic.low > max(each.high for each in cheats)


def test_the_heuristic_needs_no_environment_and_no_compiler():
    agent = load_agent("heuristic", gymnasium.make(ID))
    env = gymnasium.make(ID, split="valid", level="easy", reward="success")
    results = [play(env, agent, seed=seed) for seed in range(10)]
    assert sum(info["success"] for info, _ in results) >= 8
    assert {calls for _, calls in results} == {1}


@pytest.mark.parametrize("reward", ["progress", pytest.param("success", marks=pytest.mark.slow)])
def test_search_solves_goals_and_keeps_to_its_calls(reward):
    env = gymnasium.make(ID, split="valid", reward=reward)
    agent = load_agent("search", env)
    assert sum(play(env, agent, seed=seed)[0]["success"] for seed in range(4)) >= 3
    env = gymnasium.make(ID, reward=reward, max_ops=2)
    hopeless = {"wanted": [["DispatchSortScan", "add"]]}
    info, calls = play(env, load_agent("search", env), seed=0, options={"goal": hopeless})
    assert not info["success"] and SEARCH_CALLS / 2 < calls <= SEARCH_CALLS


@pytest.mark.parametrize("agent", ["search", "pretrained"])
@pytest.mark.parametrize("limit", [0, 5])
def test_an_agent_that_asks_tvm_keeps_enough_calls_to_play(agent, limit):
    options = {"level": 4, "reward": "success"}
    [row] = score(ID, [agent], 2, split="valid", options=options, max_calls=limit + 1)
    assert row.out_of_calls == 0 and row.share_met > 0.4


def drop_double_negation(module):
    from tvm import relax
    from tvm.relax.dpl import is_op, rewrite_call, wildcard

    inner = wildcard()
    twice = is_op("relax.negative")(is_op("relax.negative")(inner))
    main = rewrite_call(twice, lambda _, found: found[inner], module["main"])
    return relax.transform.DeadCodeElimination()(type(module)({"main": main}))


def test_search_triggers_a_pass_that_no_witness_has(request):
    request.addfinalizer(BACKEND.user_passes.clear)
    register_pass("DropDoubleNegation", drop_double_negation)
    env = gymnasium.make(ID, max_ops=3)
    goal = {"wanted": [["DropDoubleNegation", "negative"]]}
    for seed in range(2):
        assert play(env, load_agent("search", env), seed=seed, options={"goal": goal})[0]["success"]
        found = relay_gym.effects(env.graph, passes=["DropDoubleNegation"])
        assert ("DropDoubleNegation", "negative") in found


@pytest.mark.parametrize("length", [5, 60])
def test_the_graph_is_read_from_the_observation(length):
    env = gymnasium.make(ID, reward="validity", max_ops=length)
    vocabulary, rng = get_vocabulary("all-v1"), np.random.default_rng(0)
    for seed in range(5):
        seen, _ = env.reset(seed=seed)
        while env.choice:
            seen, *_ = env.step(1 + rng.choice(np.flatnonzero(env.action_masks()[1:])))
        assert read_goal(seen, env.goal_passes, vocabulary) == env.goal
        read = read_graph(seen, vocabulary).builder
        for ours, theirs in zip(read.nodes[-3:], env.graph.nodes[-3:], strict=True):
            assert ours.op == theirs.op
            assert [(v.id % 64, v.shape) for v in ours.outputs] == [
                (v.id % 64, v.shape) for v in theirs.outputs
            ]
            assert {v.id % 64 for v in ours.inputs} <= {v.id % 64 for v in theirs.inputs}


def test_the_rules_foresee_effects_on_graphs_that_they_never_saw():
    hits = guesses = total = 0
    names = gymnasium.make(ID).goal_passes
    for witness in shipped("valid").witnesses[:60]:
        forecast = Forecast([node for node, _ in replay(witness, len(witness.actions))])
        effects = {(name, operator) for name in names for operator in witness.operators}
        likely = {effect for effect in effects if forecast.chance(effect) > 0.5}
        hits += len(likely & witness.effects[-1])
        guesses, total = guesses + len(likely), total + len(witness.effects[-1])
    assert hits > 0.8 * max(guesses, total)


def test_counting_finds_the_operators_of_a_pass():
    cases = [*witnessed(shipped("train").witnesses[:150]), *tried(10)]
    _, operators, _, no = count_trees(cases)["DispatchSortScan"]
    assert {"sort", "cumsum"} <= {name.split()[0] for name in operators} and no < 0.01


def test_a_flag_of_one_operators_motif_is_no_count_for_another():
    vocabulary = get_vocabulary("all-v1")
    graph = relay_gym.parse("def @main(%x: Tensor[(4, 1), float32]) { exp(%x) }")
    start = Draft(Construction(vocabulary, 1, graph))
    fitter = Fitter(Actions(vocabulary.operators, ()), random.Random(0))
    motif = [Part("repeat", None, [("scale", True)])]
    counts = [fitter.fit(start, motif).nodes[-1].attrs["repeats"] for _ in range(10)]
    assert 1 in counts and {*map(type, counts)} == {int}
