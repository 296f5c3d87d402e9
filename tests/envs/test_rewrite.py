"""Rewrite-v0: its programs, masks, rewards and observations."""

import itertools
import math
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

import relay_gym
from relay_gym import wrappers
from relay_gym.benchmarks import get_dataset
from relay_gym.benchmarks.rewriting import best_costs
from relay_gym.benchmarks.rewriting.generated import scramble
from relay_gym.benchmarks.rewriting.natural import FAMILIES
from relay_gym.core.errors import UsageError
from relay_gym.envs.base import all_sealed
from relay_gym.envs.replay import replay
from relay_gym.envs.rewrite.env import TEST_PROGRAMS
from relay_gym.envs.state import EnvState
from relay_gym.graph.rules import RULES, op, register_rule, tensor

CHAIN = "rewrite://natural-v0/markov-steps-0"
ATTENTION = "rewrite://natural-v0/class-attention-0"


def make(benchmark=None, **options):
    return gymnasium.make("relay_gym/Rewrite-v0", benchmark=benchmark, **options)


def wander(env, steps, seed=0):
    """Random allowed actions other than finishing."""
    rng = np.random.default_rng(seed)
    for _ in range(steps):
        if len(allowed := np.flatnonzero(env.unwrapped.action_masks())) > 1:
            yield env.step(rng.choice(allowed[1:]))


def assert_equivalent(after, before):
    inputs = relay_gym.random_inputs(before)
    for got, wanted in zip(*(relay_gym.evaluate(g, inputs) for g in (after, before)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())


def test_it_passes_gymnasiums_checks():
    check_env(make(ATTENTION), skip_render_check=True)


@pytest.mark.parametrize(
    "options", [{}, {"benchmark": ATTENTION}, {"benchmark": ATTENTION, "rows": 8}]
)
def test_the_return_is_the_fall_in_cost_and_the_graph_stays_equivalent(options):
    env = make(**options)
    _, first = env.reset(seed=1)
    before = env.graph
    for observation, _, terminated, _, info in wander(env, 120):
        assert observation in env.observation_space
        assert not terminated and "masked_action" not in info
    _, reward, terminated, _, last = env.step(0)
    assert (reward, terminated) == (0, True)
    assert (first["cost"], last["cost"]) == (relay_gym.cost(before), relay_gym.cost(env.graph))
    assert env.episode_reward == pytest.approx(math.log2(first["cost"] / last["cost"]))
    assert env.episode_reward != 0
    assert_equivalent(env.graph, before)


def test_masks_and_rows_stay_those_of_a_new_episode_on_the_same_graph():
    def summary(observation):
        names = ("operators", "nodes", "costs")
        rows = np.column_stack([*map(observation.get, names), observation["moves"].astype(bool)])
        return sorted(map(tuple, rows[observation["costs"] > 0].tolist()))

    env, fresh = make(ATTENTION), make()
    env.reset(seed=0)
    for observation, *_, info in wander(env, 80):
        if "rule" in info:
            assert summary(fresh.reset(benchmark=env.graph)[0]) == summary(observation)
            assert fresh.action_masks().sum() == env.action_masks().sum()


def test_pages_reach_every_node_and_cannot_be_turned_for_ever():
    env, nodes = make(ATTENTION, rows=4), set()
    env.reset(seed=0)
    while True:
        nodes |= {option.text for option in env.scene().options if option.text[0] == "%"}
        if not env.action_masks()[-1]:
            break
        env.step(env.action_names.index("next page"))
    assert nodes == {f"%{move.node}" for move in env.program.all_moves()}


def test_the_budget_of_moves_ends_the_episode():
    env = make(CHAIN, max_moves=2)
    env.reset(seed=0)
    assert [step[2] for step in wander(env, 4)] == [False, False, False, True]


def test_forks_pickles_and_replays_go_on_alike():
    env = make()
    env.reset(seed=5)
    list(wander(env, 21))
    twins = env.fork(), pickle.loads(pickle.dumps(env))
    steps = tuple(wander(env, 30))
    assert all(data_equivalence(tuple(wander(twin, 30)), steps) for twin in twins)
    assert replay(EnvState.from_json(env.state.to_json())).reproduced


def test_a_demonstration_undoes_the_scramble_and_is_closed_while_scoring():
    env = make()
    _, info = env.reset(seed=3)
    with all_sealed(), pytest.raises(UsageError, match="closed"):
        env.fork().demonstration()
    actions = [action for _, mask, action in env.demonstration() if mask[action]]
    origin, _ = next(scramble("default", int(info["program"].rpartition("/")[2])))
    _, _, terminated, _, last = env.multistep(actions)
    assert terminated and last["cost"] == origin.cost < info["cost"]


def test_text_and_graph_observations():
    env = wrappers.TextInterface(make(CHAIN))
    text, info = env.reset(seed=0)
    assert "= %0 @ %0" in text and info["actions"][0] == "finish"
    _, _, _, _, info = env.step(info["actions"][-1])
    assert env.step("associate products")[1] > 0.5

    env = wrappers.GraphObservation(make(CHAIN))
    observation, _ = env.reset(seed=0)
    actions = observation["graph"].nodes[:, env.columns.index("action")]
    assert {*actions} == {*np.flatnonzero(env.action_masks())}


def test_a_users_rule_is_offered_and_no_record_is_claimed():
    a, exp = tensor("a"), op("exp")
    env = make(relay_gym.trace(lambda x: np.exp(x) * np.exp(x), np.ones(3)))
    register_rule("square of a power", exp(a) * exp(a), exp(a + a))
    try:
        env.reset(seed=0)
        assert [*wander(env, 2)][-1][4]["rule"] == "square of a power"
        assert "best_known" not in make(level="natural", split="test").reset(seed=1)[1]
    finally:
        RULES.unregister("square of a power")


@pytest.mark.parametrize(
    "options", [{"level": "easy"}, {"split": "x"}, {"reward": "x"}, {"max_moves": 0}, {"rows": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        make(**options)


def test_families_do_not_cross_splits():
    names = [name for families in FAMILIES.values() for name in families]
    assert len(names) == len({*names}) >= 20


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for each in FAMILIES.values() for name in each])
def test_each_family_survives_rewriting(family):
    graph = get_dataset("rewrite://natural-v0").benchmark(f"{family}-1").graph
    assert_equivalent(relay_gym.rewrite(graph, seconds=0.3), graph)


@pytest.mark.parametrize("level", ["natural", "default", "hard"])
def test_each_test_program_has_a_best_known_cost(level):
    programs = get_dataset(f"rewrite://{level}-v0/test")
    assert {*itertools.islice(programs.benchmark_uris(), TEST_PROGRAMS)} <= best_costs().keys()
    _, info = make(level=level, split="test").reset(seed=0)
    assert info["best_known"] == math.log2(info["cost"] / best_costs()[info["program"]]) > 0


@pytest.mark.parametrize(("level", "cost"), [("default", 1150526464), ("hard", 3472353548)])
def test_the_programs_are_those_of_the_records(level, cost):
    """A change to a rule or a cost changes them, and so needs a new version of the task."""
    assert relay_gym.cost(get_dataset(f"rewrite://{level}-v0/test")[0].graph) == cost


@pytest.mark.slow
def test_speedup_is_measured_at_the_end():
    env = make(CHAIN, reward="speedup")
    env.reset(seed=0)
    for _ in range(2):
        move = max(env.program.all_moves(), key=env.program.gain)
        assert env.multistep(env.actions_for([move]))[1] == 0
    _, reward, _, _, info = env.step(0)
    assert reward == math.log2(info["baseline_seconds"] / info["seconds"]) > 2
