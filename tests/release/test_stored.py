"""What the first release stored opens, evaluates, replays and resumes."""

import contextlib
import dataclasses
import json
import os
import sqlite3

import gymnasium
import numpy as np
import pytest

import relay_gym
from relay_gym import wrappers
from relay_gym.agents.cost_model import CostModel
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.runs import Settings, load_policy
from relay_gym.agents.training import train
from relay_gym.benchmarks import get_dataset, tpugraphs
from relay_gym.envs.state import load_states
from relay_gym.fuzz import run_campaign
from release import pinning
from release.pinning import FIXTURES, fixture
from support import cli_json

pytestmark = pytest.mark.usefixtures("stored")

EXPECTED = fixture("stored")
RUNS = [name for name in EXPECTED if name.startswith("runs/")]


def replay(path):
    """The last info of each episode in a file, all of which must earn their rewards again."""
    infos = []
    for state in load_states(path):
        env = gymnasium.make(state.env_id, **state.settings)
        _, reward, terminated, _, info = env.apply(state)
        assert terminated and env.state.actions == state.actions
        assert reward == pytest.approx(state.reward)
        infos.append(info)
    return infos


def rows(path, query):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(query).fetchall()


def test_a_program_computes_the_same_with_its_weights():
    with np.load(FIXTURES / "network.npz") as then:
        [output] = relay_gym.evaluate(relay_gym.load("network.relay"), {"x": then["x"]})
        np.testing.assert_allclose(output, then["y"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("path", ["episodes.jsonl", "episodes.csv"])
def test_episodes_replay(path):
    assert len(replay(path)) == 4


def test_a_transition_log_keeps_its_rows_and_takes_more():
    query = "SELECT step, action, reward, terminated, observations FROM transitions ORDER BY step"
    then, env = rows("log.sqlite", query), pinning.make(fixture("episodes")["build-listed"])
    with wrappers.SynchronousSqliteLogger(env, "log.sqlite", observations=["relay"]) as logged:
        pinning.play(logged, 0)
    assert then and rows("log.sqlite", query) == sorted(then + then)
    assert rows("log.sqlite", "SELECT count(*) FROM episodes") == [(2,)]


@pytest.mark.parametrize("run", RUNS)
def test_a_run_has_the_same_policy_and_evaluates_as_it_did(run, stored):
    opinions = pinning.opinions(load_policy(run), Settings.load(run))
    np.testing.assert_allclose(opinions, EXPECTED[run], atol=1e-4)
    then = json.loads((stored / run / "results.json").read_text())
    now = evaluate_run(run, then["episodes"])
    assert then.keys() - now.keys() <= {"format", "version", "sample_verdicts"}
    assert now["env"].lower().endswith(f"{then['env']}-v0") and now["steps"] == then["steps"]
    assert len(replay(f"{run}/episodes.jsonl")) == then["episodes"]


@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_and_its_checkpoint_keeps_its_keys(run):
    def checkpoint():
        with np.load(f"{run}/checkpoint.npz") as arrays:
            return dict(arrays)

    then = checkpoint()
    train(dataclasses.replace(Settings.load(run), steps=int(then["steps"]) + 1), run)
    now = checkpoint()
    assert then.keys() <= now.keys() and now["steps"] > then["steps"]
    assert now["curve"][: len(then["curve"])].tolist() == then["curve"].tolist()
    adam_steps = [key for key in then if key.startswith("step/")]
    assert adam_steps and all(now[key] > then[key] for key in adam_steps)


def test_a_campaign_resumes_with_its_groups(stored):
    then, query = EXPECTED["campaign"], "SELECT number, verdict FROM trials ORDER BY number"
    trials = rows("campaign/campaign.sqlite", query)
    flags = dict(zip(then["flags"][::2], then["flags"][1::2], strict=True))
    options = {"opset": flags["--opset"], "seed": int(flags["--seed"])}
    opened = run_campaign("campaign", minutes=0, **options)
    assert (opened.verdicts, opened.triggered) == (then["verdicts"], then["passes_triggered"])
    assert {g.case.report.signature: len(g.times) for g in opened.groups} == then["groups"]
    resumed = run_campaign("campaign", graphs=then["graphs"] + 3, **options)
    assert resumed.graphs == then["graphs"] + 3
    assert resumed.groups[0].case == opened.groups[0].case
    assert rows("campaign/campaign.sqlite", query)[: len(trials)] == trials
    assert (stored / "campaign/index.html").exists()


def test_a_campaigns_fault_has_the_same_signature(stored):
    [group] = stored.glob("campaign/groups/*")
    fault = json.loads((group / "fault.json").read_text())
    graph, pipeline = (
        relay_gym.load(group / "program.relay"),
        relay_gym.Pipeline(**fault["pipeline"]),
    )
    assert relay_gym.check(graph, pipeline, seed=fault["seed"]).signature == fault["signature"]


def test_a_fault_met_in_optimize_replays(stored):
    [folder] = stored.glob("faults/*")
    [info] = replay(folder / "actions.jsonl")
    assert info["verdict"] == json.loads((folder / "fault.json").read_text())["verdict"]


def test_a_cost_model_gives_the_same_scores():
    graph = get_dataset("tpugraphs://layout-cpu-shipped/test")[0].load()
    scores = CostModel.load("cost-model", "cpu").scores(graph)
    np.testing.assert_allclose(scores, EXPECTED["cost-model"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("cache", ["empty", "cache"])
def test_a_layout_recording_reads_the_same_with_and_without_the_old_cache(
    cache, stored, monkeypatch
):
    monkeypatch.setenv("RELAY_GYM_CACHE", str(stored / cache))
    [file] = tpugraphs.find_files("recording")
    assert pinning.content_digest(file.load(), {}) == EXPECTED["recording"]


@pytest.mark.slow
def test_the_old_caches_of_verdicts_and_kernels_do_no_harm(stored):
    environment = os.environ | {"RELAY_GYM_CACHE": str(stored / "cache")}
    [report] = cli_json("check", "graphs/0.relay", env=environment)
    assert report["verdict"] == "ok"
    replayed = cli_json("replay", "episodes.jsonl", env=environment)
    assert [record["reproduced"] for record in replayed] == [True] * 4
