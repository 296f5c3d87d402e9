import hashlib
import itertools
import pickle
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_gym
from relay_gym.envs.build import goal_observation as shown
from relay_gym.envs.build.goals import LEVELS, MAX_LEVEL, PARTIAL_CREDIT, Goal
from relay_gym.envs.build.growing import grow
from relay_gym.envs.build.witnesses import TIGHT, shipped
from relay_gym.envs.replay import replay
from relay_gym.envs.state import EnvState
from relay_gym.graph.construction import get_vocabulary
from toy_env import play

SUM_THEN_PRODUCT = """
def @main(%x: Tensor[(2, 2), float32], %a: Tensor[(2, 2), float32], %b: Tensor[(2, 2), float32]) {
  sigmoid(matmul(%x, add(%a, %b)))
}"""
PINNED = {"easy": "7282b0b9c634", "default": "0f9945fd5841", "hard": "ac77276c985d"}
"""Of the release 2d17865: the starting graphs, their observations and masks, and the budgets."""


def make(**options):
    return gymnasium.make("relay_gym/GraphBuild-v1", **options).unwrapped


def solve(env):
    return env.multistep([action for _, _, action in env.demonstration()])


def pairs(effects):
    return {tuple(effect) for effect in effects}


def test_the_checker_passes():
    check_env(gymnasium.make("relay_gym/GraphBuild-v1").unwrapped)


@pytest.mark.parametrize("level", LEVELS)
def test_the_witness_solves_each_goal_and_the_starting_graph_does_not(level):
    env = make(level=level, split="valid")
    for seed in range(12):
        _, info = env.reset(seed=seed)
        wanted, avoid = pairs(info["goal"]["wanted"]), pairs(info["goal"]["avoid"])
        assert relay_gym.effects(env.graph).isdisjoint(wanted | avoid)
        _, reward, over, _, end = solve(env)
        found = relay_gym.effects(env.graph)
        assert over and end["success"] and reward == pytest.approx(1)
        assert wanted <= found and found.isdisjoint(avoid)


@pytest.mark.parametrize(("level", "digest"), PINNED.items())
def test_starts_budgets_and_observations_stay_as_they_were_released(level, digest):
    env, found = make(level=level, reward="validity"), hashlib.sha256()
    for seed in range(400):
        seen, info = env.reset(seed=seed)
        shown = (seen[name].round(4) for name in sorted(seen.keys() - {"goal", "unmet"}))
        found.update(repr((env.graph.structural_hash, info["budget"], seen["goal"].shape)).encode())
        found.update(b"".join(each.tobytes() for each in (*shown, env.action_masks())))
    assert found.hexdigest()[:12] == digest


@pytest.mark.parametrize("split", ["train", "valid", "test"])
def test_a_numbered_level_wants_so_many_effects_within_a_tight_budget(split):
    for level in range(1, MAX_LEVEL + 1):
        env = make(level=level, split=split, reward="validity")
        starts = [env.reset(seed=seed) for seed in range(5)]
        for seen, info in starts:
            wanted, avoid = pairs(info["goal"]["wanted"]), pairs(info["goal"]["avoid"])
            assert len(wanted) == level and wanted.isdisjoint(avoid) and info["group"]
            assert env.observation_space.contains(seen)
            assert level < 8 or (avoid and info["budget"] < level)
        assert level < 12 or sum(info["budget"] for _, info in starts) < 0.6 * 5 * level


@pytest.mark.parametrize("level", [1, 5, 16, 32])
def test_the_witness_of_a_numbered_level_meets_its_goal_with_the_whole_budget(level):
    env = make(level=level, split="test", reward="success")
    for seed in range(3):
        _, info = env.reset(seed=seed)
        start = env.graph
        assert relay_gym.effects(start).isdisjoint(env.goal.wanted + env.goal.avoid)
        *_, end = solve(env)
        assert end["success"] and end["share_met"] == 1
        assert len(env.graph.nodes) == len(start.nodes) + info["budget"]
    assert replay(EnvState.from_json(env.state.to_json())).reproduced


@pytest.mark.parametrize("level", [2, 4, 16])
def test_a_test_goal_wants_a_combination_that_no_training_witness_has(level):
    witnesses = shipped("train").witnesses + shipped("train", TIGHT).witnesses
    known = [frozenset().union(*each.effects) for each in witnesses]
    env = make(level=level, split="test", reward="validity")
    for seed in range(10):
        wanted = pairs(env.reset(seed=seed)[1]["goal"]["wanted"])
        assert not any(wanted <= effects for effects in known)


def test_the_share_met_says_how_near_a_failure_came():
    a, b, c, d = (("FuseOps", name) for name in ("exp", "tanh", "erf", "add"))
    goal = Goal((a, b, c), (d,))
    found = [(), (a,), (a, b, c, d), (a, b, c)]
    assert [goal.share_met(frozenset(each)) for each in found] == [0, 1 / 3, 3 / 4, 1]


def test_no_goal_wants_a_bystander():
    """A pass that matches a pattern rewrites only the operators that can lower to a part of it."""
    products = {"matmul", "nn.matmul", "nn.dense", "nn.batch_matmul"}
    norms = {"nn.layer_norm", "nn.group_norm", "nn.space_to_depth", "nn.depth_to_space"}
    parts = {
        "AdjustMatmulOrder": {*products, "transpose"},
        "CombineParallelMatmul": products,
        "ExpandMatmulOfSum": {*products, "add", "nn.bias_add"},
        "FoldBatchnormToConv2D": {"nn.conv2d", "nn.batch_norm"},
        "OptimizeLayoutTransform": {"layout_transform"},
        "RemoveRedundantReshape": {"reshape", "reshape_like", "nn.batch_flatten", *norms},
        "ReorderPermuteDimsAfterConcat": {"transpose", "concatenate"},
        "ReorderTakeAfterMatmul": {*products, "take"},
    }
    for level, split in itertools.product(("default", "hard", 16), ("train", "test")):
        env = make(level=level, split=split, reward="validity")
        for seed in range(150):
            goal = env.reset(seed=seed)[1]["goal"]
            assert all(op in parts.get(name, [op]) for name, op in goal["wanted"] + goal["avoid"])


def test_a_witness_that_gained_only_bystanders_gives_way_to_another():
    env, level = make(level="easy"), LEVELS["easy"]
    draws = ((n, shipped("train").draw(np.random.default_rng([n, 0]), level)) for n in range(2000))
    for seed, drawn in itertools.islice((each for each in draws if not each[1].goal.wanted), 3):
        _, info = env.reset(options={"episode_seed": seed})
        assert [node.op for node in env.graph.nodes] == [*drawn.witness.operators[: drawn.start]]
        assert info["goal"]["wanted"] and info["budget"] == 1 and solve(env)[-1]["success"]
    assert seed


@pytest.mark.parametrize("reward", ["progress", "success", "validity"])
def test_a_goal_that_the_starting_graph_meets_is_refused(reward):
    env = make(benchmark=relay_gym.parse(SUM_THEN_PRODUCT), reward=reward)
    met = {"wanted": [["ExpandMatmulOfSum", "add"]]}
    with pytest.raises(relay_gym.Error, match="already meets the goal"):
        env.reset(seed=0, options={"goal": met})
    with pytest.raises(relay_gym.Error, match="reset"):
        env.step(0)
    env.reset(seed=0, options={"goal": {"wanted": [*met["wanted"], ["FastMathTransform", "exp"]]}})


def test_the_answer_is_closed_while_an_agent_is_scored():
    env = make()
    env.reset(seed=0)
    env.sealed = True
    for each in (env, env.fork()):
        with pytest.raises(relay_gym.Error, match="closed"):
            each.demonstration()


def test_a_demonstration_shows_what_playing_it_shows():
    env = make()
    for seed in range(8):
        observation, _ = env.reset(seed=seed)
        for seen, mask, action in list(env.demonstration()):
            assert data_equivalence(seen, observation) and (mask == env.action_masks()).all()
            assert env.observation_space.contains(observation)
            observation = env.step(action)[0]
    with pytest.raises(relay_gym.Error, match="before its first step"):
        next(env.demonstration())


def test_a_return_depends_on_the_final_graph_and_failure_earns_little():
    dense, sparse = make(level="easy"), make(level="easy", reward="success")
    outcomes = Counter()
    for seed in range(60):
        for env in (dense, sparse):
            env.reset(seed=seed)
            *steps, last = play(env, np.random.default_rng(seed))
        assert not any(step[2] for step in steps)
        success = last[2] == 1
        assert (
            sparse.episode_reward
            == success
            == dense.goal.is_met(frozenset(relay_gym.effects(dense.graph)))
        )
        assert (
            dense.episode_reward == pytest.approx(1)
            if success
            else 0 <= dense.episode_reward <= PARTIAL_CREDIT
        )
        outcomes[success] += 1
    assert outcomes[True] and outcomes[False]


def test_the_observation_shows_the_goal_and_what_is_met():
    env = make()
    first, info = env.reset(seed=3)
    last, *_ = solve(env)
    goal = [(shown.WANTED, *e) for e in info["goal"]["wanted"]]
    goal += [(shown.AVOID, *e) for e in info["goal"]["avoid"]]
    for observation, wanted_state in ((first, shown.ABSENT), (last, shown.PRESENT)):
        rows = [row for row in shown.whole_numbers(observation)["goal"] if row[0]]
        assert [(k, env.goal_passes[p - 1], env.action_names[o]) for k, p, o, *_ in rows] == goal
        assert [row[3] for row in rows] == [
            wanted_state if row[0] == shown.WANTED else shown.ABSENT for row in rows
        ]


def test_no_starting_graph_is_in_two_splits_and_every_pass_matters():
    first = {
        split: {w.actions[0] for w in shipped(split).witnesses + shipped(split, TIGHT).witnesses}
        for split in ("train", "valid", "test")
    }
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(first.values(), 2))
    env = make(split="test")
    goals = [env.reset(seed=seed)[1]["goal"]["wanted"] for seed in range(400)]
    passes = Counter(name for wanted in goals for name in {name for name, _ in wanted})
    assert passes.keys() == {*env.goal_passes} and min(passes.values()) >= 10
    assert len({str(wanted) for wanted in goals}) > 300


def test_forks_pickles_and_states_go_on_alike():
    env = make()
    env.reset(seed=5, options={"goal": {"wanted": [["FastMathTransform", "exp"]]}})
    play(env, np.random.default_rng(0), steps=3)
    twins = [env.fork(), pickle.loads(pickle.dumps(env))]
    steps = tuple(play(env, np.random.default_rng(1)))
    for twin in twins:
        assert data_equivalence(tuple(play(twin, np.random.default_rng(1))), steps)
    assert replay(EnvState.from_json(env.state.to_json())).reproduced
    assert env.reset()[1]["goal"]["wanted"] != [["FastMathTransform", "exp"]]


@pytest.mark.parametrize(
    "options",
    [{"benchmark": relay_gym.parse(SUM_THEN_PRODUCT)}, {"opset": "common"}, {"bounds": {"dim": 6}}],
)
def test_other_starts_and_operators_get_a_witness_of_their_own(options):
    env = make(**options)
    for seed in range(2):
        env.reset(seed=seed)
        assert solve(env)[-1]["success"]


def test_the_rewards_of_v0_remain():
    env = make(reward={"diversity": 1, "success": 100})
    env.reset(seed=0)
    assert 100 < solve(env)[1] < 120


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from(["GraphBuild-v0", "GraphBuild-v1"]))
def test_actions_for_builds_a_graph_again(seed, name):
    env = gymnasium.make(f"relay_gym/{name}", max_ops=5, reward="validity").unwrapped
    env.reset(seed=seed)
    play(env, np.random.default_rng(seed))
    graph = env.graph
    env.reset(seed=seed)
    assert env.multistep(env.actions_for(graph))[2]
    assert env.graph.structural_hash == graph.structural_hash


def test_the_shipped_witnesses_are_those_that_grow():
    everything = [w for split in ("train", "valid", "test") for w in shipped(split).witnesses]
    for number in range(6):
        assert grow(get_vocabulary("all-v1"), np.random.default_rng(number)) in everything


@pytest.mark.parametrize(
    ("options", "goal", "message"),
    [
        ({"level": "medium"}, None, "unknown level"),
        ({"level": 0}, None, "numbered level"),
        ({"level": 33}, None, "numbered level"),
        ({"level": 2.5}, None, "numbered level"),
        ({"level": 4, "opset": "common"}, None, "choose a named level"),
        ({"level": 16, "max_ops": 1}, None, "max_ops"),
        ({"split": "dev"}, None, "unknown split"),
        ({}, {"wanted": []}, "at least one wanted"),
        ({}, {"wanted": ["FuseOps"]}, "a goal is like"),
        ({}, {"wanted": [["FuseOp", "add"]]}, "FuseOps"),
        ({}, {"wanted": [["FuseOps", "ad"]]}, "unknown operator"),
    ],
)
def test_bad_input_is_named(options, goal, message):
    with pytest.raises(relay_gym.Error, match=message):
        make(**options).reset(options={"goal": goal})
