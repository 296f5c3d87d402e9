"""What the release of each task's v1 stored opens whole, and means the same."""

import dataclasses
import json

import gymnasium
import numpy as np
import pytest

from relay_gym.agents.cost_model import CostModel
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.agents.training import train
from relay_gym.agents.tuning.model import Model, policy_inputs
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.tuning.tiled.table import load_table
from relay_gym.compilers.tuning.tiled.tilings import TILINGS
from relay_gym.envs.state import load_states
from relay_gym.fuzz import run_campaign
from release import pinning
from release.pinning import FIXTURES, fixture

pytestmark = pytest.mark.usefixtures("stored_v1")

EXPECTED, PRODUCTS = fixture("v1/stored"), fixture("v1/episodes")
each_run = pytest.mark.parametrize("run", ["goals", "tiles", "layout"])


def applied(state):
    env = gymnasium.make(state.env_id, **state.settings)
    assert env.apply(state)[2] and env.state.actions == state.actions
    return env


@pytest.mark.parametrize("task", PRODUCTS)
def test_episodes_make_the_same_graphs_plans_and_picks(task):
    states = load_states(f"{task}.jsonl")
    envs = list(map(applied, states))
    assert list(map(pinning.product, envs)) == PRODUCTS[task]
    if task != "goals":  # Goals that asked for an operator which no pass rewrites have changed.
        assert [env.episode_reward for env in envs] == pytest.approx([s.reward for s in states])


@each_run
def test_a_runs_policy_gives_the_same_logits_and_values(run):
    with np.load(FIXTURES / "v1/policies.npz") as arrays:
        episode = {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(run)}
    now = pinning.logits_and_values(load_policy(f"runs/{run}"), episode)
    np.testing.assert_allclose(now, episode["expected"], rtol=1e-4, atol=1e-4)


@each_run
def test_a_run_evaluates_and_its_episodes_replay(run, stored_v1):
    then = json.loads((stored_v1 / "runs" / run / "results.json").read_text())
    now = evaluate_run(f"runs/{run}", then["episodes"])
    assert then.keys() - now.keys() <= {"format", "version", "sample_verdicts"}
    assert (now["env_id"], now["steps"]) == (then["env_id"], then["steps"])
    assert len(list(map(applied, load_states(f"runs/{run}/episodes.jsonl")))) == then["episodes"]


@pytest.mark.slow
@each_run
def test_a_run_resumes(run):
    def checkpoint():
        with np.load(f"runs/{run}/checkpoint.npz") as arrays:
            return dict(arrays)

    then, folder = checkpoint(), f"runs/{run}"
    train(dataclasses.replace(Settings.load(folder), steps=int(then["steps"]) + 1), folder)
    now = checkpoint()
    assert then.keys() <= now.keys() and now["steps"] > then["steps"]
    assert now["curve"][: len(then["curve"])].tolist() == then["curve"].tolist()


def test_a_campaign_opens_with_its_groups_and_resumes():
    then = EXPECTED["campaign"]
    flags = dict(zip(then["flags"][::2], then["flags"][1::2], strict=True))
    options = {"opset": flags["--opset"], "seed": int(flags["--seed"])}
    opened = run_campaign("campaign", minutes=0, **options)
    assert (opened.verdicts, opened.triggered) == (then["verdicts"], then["passes_triggered"])
    assert {g.case.report.signature: len(g.times) for g in opened.groups} == then["groups"]
    assert run_campaign("campaign", graphs=then["graphs"] + 1, **options).graphs > then["graphs"]


def test_a_minari_data_set_opens_and_its_episodes_play_again():
    dataset = pytest.importorskip("minari").MinariDataset("offline-v0/data")
    then, env = EXPECTED["offline"], dataset.recover_environment()
    assert (dataset.total_episodes, dataset.total_steps) == (then["episodes"], then["steps"])
    for episode, start in zip(dataset, dataset.storage.get_episode_metadata([0, 1]), strict=True):
        first, _ = env.reset(seed=int(start["seed"]), options=start["options"])
        for name, array in first.items():
            np.testing.assert_allclose(array, episode.observations[name][0], 1e-5, 1e-6)
        assert [env.step(action)[1] for action in episode.actions] == pytest.approx(episode.rewards)


def test_a_table_and_a_model_of_tilings_hold_the_same():
    races = load_table("tilings.csv.gz")
    assert pinning.table_digest(races) == EXPECTED["table"]
    model = Model.load("tiling-model")
    opinions = pinning.opinions_on_tilings(model, races)
    for race, now, then in zip(races, opinions, EXPECTED["tiling-model"], strict=True):
        assert now["scores"] == pytest.approx(then["scores"], abs=1e-4)
        for i, value in enumerate(then["draft"]):  # Of options that tie, rounding picked one.
            step = race.profile, tuple(then["draft"][:i]), race.cpu
            logits = model.logits(policy_inputs(*step))
            assert logits[TILINGS.options(*step).index(value)] > logits.max() - 1e-5


def test_a_cost_model_gives_the_same_scores():
    graph = get_dataset("tpugraphs://layout-cpu-families/test")[0].load()
    scores = CostModel.load("cost-model", "cpu").scores(graph)
    np.testing.assert_allclose(scores[:32], EXPECTED["cost-model"], rtol=1e-5)
