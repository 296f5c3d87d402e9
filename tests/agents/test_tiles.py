"""The agents of Optimize-v1, their table and their search."""

import gzip
import itertools
import json

import numpy as np
import optimize_graphs as graphs
import pytest
import torch

import relay_gym
from relay_gym.agents import load_agent
from relay_gym.agents.tuning import memory, model, players, tune
from relay_gym.agents.tuning.ranker import Ranker
from relay_gym.agents.tuning.search import guide_of
from relay_gym.agents.tuning.tile_network import TileNetwork
from relay_gym.compilers.kernels.stages import Tiling
from relay_gym.compilers.tuning.tiled import rules
from relay_gym.compilers.tuning.tiled.table import add_to_table, load_table
from relay_gym.compilers.tuning.tiled.tilings import TILINGS, Cpu
from relay_gym.envs.optimize import TiledOptimizeEnv
from support import cli, cli_json


@pytest.fixture(scope="module")
def races():
    return load_table(model.TABLE)


def started(graph, **options):
    env = TiledOptimizeEnv(graph, threads=1, baseline="heuristic", **options)
    env.reset(seed=0)
    return env


def plan_of(env, agent):
    return env.draft.follow(guide_of(agent, env)).plan


def test_the_shipped_model_is_of_the_shipped_table_which_has_only_training_kernels(races):
    rows = sum(len(race.times) for race in races)
    assert rows == json.loads((model.SHIPPED / model.RECORD).read_text())["rows"] >= 20_000
    training = set(relay_gym.benchmarks.get_dataset("kernels-v1/train").benchmark_uris())
    assert {race.benchmark for race in races} <= training
    assert {race.cpu.lanes for race in races} == {8, 16}


@pytest.mark.slow
def test_a_ranker_beats_the_rules_on_kernels_that_it_has_not_seen(races):
    def regret(ranker):
        picks = ([*r.times][ranker.scores(r.profile, [*r.times], r.cpu).argmin()] for r in unseen)
        pairs = zip(unseen, picks, strict=True)
        return np.mean([np.log(r.times[pick] / min(r.times.values())) for r, pick in pairs])

    unseen = [race for race in races if race.benchmark[-1] in "37"]
    seen = [race for race in races if race.benchmark[-1] not in "37"]
    assert regret(Ranker.fit(seen, trees=100)) < 0.9 * regret(Ranker())


def test_the_ranker_learns_from_new_times(races):
    race, ranker = races[0], model.shipped().ranker
    tilings = list(race.times)
    order = ranker.scores(race.profile, tilings, race.cpu).argsort()
    turned = race._replace(times={tilings[i]: 1 - 0.05 * rank for rank, i in enumerate(order)})
    before, after = (
        np.corrcoef(each.scores(race.profile, tilings, race.cpu), [*map(turned.times.get, tilings)])
        for each in (ranker, ranker.updated([turned] * 4))
    )
    assert after[0, 1] > before[0, 1] + 0.1


@pytest.mark.parametrize("cpu", [Cpu(4, 16, 1), Cpu(4, 32, 64, 64, 1024, 2048)])
def test_both_agents_give_allowed_tilings_on_other_cpus(races, cpu):
    for race, tiler in itertools.product(races[::150], [rules.by_rules, model.shipped().tiling]):
        assert TILINGS.allows(race.profile, tiler(race.profile, cpu), cpu)


@pytest.mark.parametrize("name", ["heuristic", "pretrained"])
def test_an_agent_needs_only_observations(name):
    env = TiledOptimizeEnv(graphs.convolutions(), reward="kernels", threads=1)
    agent, (observation, _), done = load_agent(name, TiledOptimizeEnv()), env.reset(), False
    while not done:
        observation, reward, done, _, info = env.step(agent(observation, env.action_masks()))
    assert info["verdict"] == "ok" and reward > 1
    if name == "heuristic":
        advised = started(graphs.convolutions(), reward="kernels")
        graphs.play(advised, graphs.advised)
        assert advised.state.actions == env.state.actions


@pytest.mark.parametrize("name", ["conv-342", "dense-193", "grouped-177"])
def test_training_starts_from_the_shipped_policy_however_low_its_scores_lie(name):
    env = started(f"benchmark://kernels-v1/{name}")
    network = TileNetwork(env.observation_space, env.action_space.n)
    network.scorer[-1].bias.data -= 100

    def greedy(observation, mask):
        logits, _ = network({key: torch.tensor(x)[None] for key, x in observation.items()})
        return int(logits[0].masked_fill(~torch.tensor(mask), -torch.inf).argmax())

    expected = plan_of(env, players.player(model.shipped().sample))
    assert plan_of(env, greedy).schedules == expected.schedules


def test_the_search_improves_a_poor_start_and_a_second_model_starts_from_its_result():
    env, races = started(graphs.dense(48, 96, 80)), []

    def plainest(observation, mask):
        return (
            int(np.flatnonzero(mask)[1]) if mask[1] or observation["decision"][0] * mask[2] else 0
        )

    [(_, poor)] = plan_of(env, plainest).schedules
    best = tune(env, 600, agent=plainest, report=races.append, stop=lambda: len(races) > 1)
    [(_, found)], [job] = best.draft.plan.schedules, best.draft.kernels
    assert poor.rows * poor.vectors == 1 < found.rows * found.vectors
    assert best.validate() is None and env.state.actions == ()
    assert memory.recall(job, best.draft.space.machine) == found


def test_a_kept_tiling_is_used_and_a_damaged_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path))
    first = tune(started(graphs.dense(9, 24, 16)), 0).draft
    [job], machine = first.kernels, first.space.machine
    kept = first.space.plainest(job, ())
    memory.remember(job, machine, kept)
    net = graphs.Network()
    x = net.call("nn.relu", net.call("nn.dense", net.input("y", (9, 24)), net.weight(16, 24)))
    other = started(net.build([net.call("nn.dense", x, net.weight(8, 16))]))
    assert kept in dict(tune(other, 0).draft.plan.schedules).values()
    memory.remember(job, machine, Tiling(rows=1000))
    assert tune(started(graphs.dense(9, 24, 16)), 0).draft.plan == first.plan


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        lambda text: f"\ufeffMy tilings\n\n{text}\n,,,\n",
        lambda text: "\n".join([text.split("\n")[0], *sorted(text.split("\n")[1:], key=len)]),
    ],
)
def test_a_table_reads_the_same_after_a_spreadsheet(races, saved, tmp_path):
    some = [race._replace(processor="a CPU") for race in races[:4]]
    add_to_table(path := tmp_path / "t.csv", some)
    path.write_text(saved(path.read_text()))
    assert sorted(load_table(path), key=some.index) == some


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n1,0,", "\n2,0,", "version 2"),
        ("\n1,0,", "\n1,n/a,", "n/a"),
        ("kernel_rows", "rows", "kernel_rows' is missing"),
        (",direct,", ",fourier,", "fourier"),
        ("tiling_", "", "tiling_algorithm' is missing"),
    ],
)
def test_a_bad_table_is_named_and_left_alone(races, old, new, message, tmp_path):
    add_to_table(path := tmp_path / "t.csv", races[:9])
    path.write_text(text := path.read_text().replace(old, new))
    assert message in cli("tilings", "record", "--out", path, "--threads", 1, status=2).stderr
    assert path.read_text() == text


def test_recording_keeps_a_users_columns_and_notes(races, tmp_path):
    add_to_table(path := tmp_path / "t.csv", races[:1])
    header, *rows = path.read_text().splitlines()
    text = "\n".join(["My tilings", f"note,{header}", *(f'"a, b",{row}' for row in rows)]) + "\n"
    path.write_text(text)
    cli("tilings", "record", "--out", path, "--threads", 1, "--rows", len(rows) + 1)
    first, *later = load_table(path)
    assert path.read_text().startswith(text) and first == races[0] and later


@pytest.mark.slow
def test_record_resume_fit_and_use_a_model_of_ones_own(tmp_path):
    record = "tilings", "record", "--out", "t.csv.gz", "--threads", 1, "--rows"
    cli(*record, 5, cwd=tmp_path)
    start = gzip.decompress((tmp_path / "t.csv.gz").read_bytes())
    [said] = cli_json(*record, 60, cwd=tmp_path)
    whole = gzip.decompress((tmp_path / "t.csv.gz").read_bytes())
    assert whole.startswith(start) and whole.count(b"\n") - 1 == said["rows"] >= 60
    cli("tilings", "fit", "t.csv.gz", "--out", "mine", "--rounds", 2, cwd=tmp_path)
    relay_gym.save(graphs.dense(), tmp_path / "a.relay")
    optimize = "optimize", "a.relay", "--policy", "mine", "--seconds", 0
    assert cli_json(*optimize, cwd=tmp_path)[0]["verdict"] == "ok"
    (tmp_path / "mine" / model.RANKER).write_bytes(b"damaged")
    assert "mine" in cli(*optimize, cwd=tmp_path, status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Optimize-v0", "Optimize-v1"])
def test_a_run_of_either_version_guides_the_command(name, tmp_path):
    for rows in range(1, 9):
        relay_gym.save(graphs.dense(), tmp_path / "graphs" / f"{rows}.relay")
    options = "--benchmarks", "graphs", "--reward", "kernels", "--set", "threads=1"
    cli("train", "--env", name, "--steps", 64, "--out", "run", *options, cwd=tmp_path)
    [said] = cli_json("optimize", "graphs/1.relay", "--policy=run", "--seconds=0", cwd=tmp_path)
    assert (said["env"], said["verdict"]) == (f"relay_gym/{name}", "ok")
