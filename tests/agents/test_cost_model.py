import csv
import dataclasses
import json

import numpy as np
import pytest
import torch
from tpugraphs_files import layout_arrays, write
from typer.testing import CliRunner

import relay_gym
from relay_gym.agents import cost_model, runs
from relay_gym.agents.cost_model import CostModel, Settings
from relay_gym.agents.cost_model.training import (
    backpropagate,
    for_one_pass,
    pairwise_loss,
    time_loss,
)
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.training import train
from relay_gym.benchmarks import get_dataset
from relay_gym.benchmarks.tpugraphs import find_files, kendall_tau, read
from relay_gym.benchmarks.tpugraphs.preprocess import pruned_segments
from relay_gym.cli import build_app
from relay_gym.core.errors import Notice
from relay_gym.envs.layout import LayoutEnv
from support import shared

SHIPPED = "tpugraphs://layout-cpu-shipped"
SMALL = Settings(width=16, layers=1, steps=200, batch=32)
TINY = dataclasses.replace(SMALL, steps=3)


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Small tensors gain nothing from threads, and lose much on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def model():
    return cost_model.fit(get_dataset(f"{SHIPPED}/train"), SMALL)


def test_it_learns_to_rank_unseen_graphs(model):
    results = list(cost_model.evaluate(model, find_files(f"{SHIPPED}/valid")))
    assert cost_model.mean_metrics(results)["kendall_tau"] > 0.4


@pytest.mark.slow
def test_it_learns_held_out_configurations_of_a_real_graph_in_segments():
    graph = read(shared("tpugraphs/derived/cleaned_alexnet.npz"))
    order = np.random.default_rng(0).permutation(graph.num_configs)
    known = graph.runtimes.copy()
    known[order[500:]] = np.nan
    settings = dataclasses.replace(SMALL, threshold=50, steps=600)
    assert len(pruned_segments(graph, settings.threshold)) > 1
    model = cost_model.fit([dataclasses.replace(graph, runtimes=known)], settings)
    tau = kendall_tau(model.scores(graph, order[-1000:]), graph.runtimes[order[-1000:]])
    assert tau > 0.82  # What ridge regression on the ranks reaches.


def test_by_default_training_makes_one_pass_over_large_data(tmp_path, monkeypatch):
    files = find_files(f"{SHIPPED}/train")
    assert for_one_pass(Settings(), files) == Settings()
    assert for_one_pass(Settings(), files * 50).steps == 50 * 32 * 48 // 64
    monkeypatch.setattr(Settings, "steps", 1)
    cli_json("tpugraphs", "train", files[0].path, "--batch", 16, "--out", tmp_path)
    assert CostModel.load(tmp_path).settings.steps == 48 // 16


def test_the_pairwise_loss():
    runtimes = torch.tensor([7e10, 7e10 + 1, 7e10 + 1], dtype=torch.float64)
    assert pairwise_loss(torch.tensor([0.0, 20, 90]), runtimes) < 1e-6
    assert pairwise_loss(torch.tensor([20.0, 0, 0]), runtimes) == pytest.approx(20)
    assert pairwise_loss(torch.tensor([1.0, 2]), runtimes[1:]) == 0


def test_stored_embeddings_give_the_exact_gradient(tmp_path):
    graph = read(write(tmp_path / "g.npz", layout_arrays(60, 20)))
    model = cost_model.fit([graph], dataclasses.replace(TINY, threshold=10))
    configs, parameters = np.arange(16), list(model.network.parameters())
    scores = sum(model.embed(graph, nodes, configs) for nodes in model.segments(graph))
    loss = time_loss(scores, torch.tensor(graph.runtimes[configs], device=model.device))
    expected = torch.autograd.grad(loss, parameters)
    model.network.zero_grad()
    assert backpropagate(model, graph, configs) == pytest.approx(loss.item())
    torch.testing.assert_close([p.grad for p in parameters], expected, atol=1e-5, rtol=1e-3)


def test_activations_do_not_grow_with_the_graph(tmp_path):
    def most_bytes_kept(nodes):
        graph = read(write(tmp_path / f"{nodes}.npz", layout_arrays(nodes, nodes // 2)))
        model = cost_model.fit([graph], dataclasses.replace(TINY, steps=1, threshold=100))
        totals = [0]

        class Kept:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                totals.append(totals[-1] + tensor.nbytes)

            def __del__(self):
                totals.append(totals[-1] - self.tensor.nbytes)

        with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
            backpropagate(model, graph, graph.measured)
        return max(totals)

    assert most_bytes_kept(2000) < 1.5 * most_bytes_kept(200)


def test_it_plays_the_environment_as_it_scores(model):
    env = LayoutEnv(f"{SHIPPED}/valid/net008")
    (seen, _), rows = env.reset(seed=0), []
    for _ in range(16):
        seen, *_, info = env.step(model.act(seen, env.action_masks()))
        rows.append(info["row"])
    assert (np.diff(model.scores(env.benchmark.load(), rows)) > -1e-4).all()


def test_a_batch_of_observations_scores_as_each_alone():
    model = cost_model.fit(find_files(SHIPPED)[:3], dataclasses.replace(TINY, facts=False))
    seen = [LayoutEnv().reset(seed=seed)[0] for seed in range(3)]
    batch = {k: torch.tensor(np.stack([s[k] for s in seen]), device=model.device) for k in seen[0]}
    score = model.network.score_observations
    alone = [score({k: v[i : i + 1] for k, v in batch.items()}) for i in range(3)]
    torch.testing.assert_close(score(batch), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_a_seed_decides_the_model():
    graph = find_files(SHIPPED)[0].load()
    settings = [dataclasses.replace(TINY, seed=seed) for seed in (0, 0, 1)]
    a, b, c = (cost_model.fit([graph], each, "cpu").scores(graph) for each in settings)
    assert np.array_equal(a, b) and not np.array_equal(a, c)


@pytest.mark.parametrize("changes", [{}, {"members": 2, "attention": True}])
def test_stopped_training_goes_on_exactly(tmp_path, changes):
    graphs, path = find_files(SHIPPED)[:3], tmp_path / "checkpoint"
    settings, steps = dataclasses.replace(TINY, steps=6, **changes), []
    for stop in (lambda: len(steps) == 3), (lambda: False):
        resumed = cost_model.fit(graphs, settings, "cpu", lambda n, _: steps.append(n), stop, path)
    resumed.save(tmp_path)
    whole = cost_model.fit(graphs, settings, "cpu")
    assert steps == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(CostModel.load(tmp_path, "cpu").weights(), whole.weights())
    with pytest.warns(Notice, match="starts afresh"):
        cost_model.fit(graphs[:2], settings, checkpoint=path)
    path.write_text("mine")
    with pytest.raises(relay_gym.Error, match="would be replaced"):
        cost_model.fit(graphs, settings, checkpoint=path)


def test_save_and_load(model, tmp_path):
    graph = find_files(SHIPPED)[0].load()
    model.save(tmp_path)
    np.testing.assert_allclose(CostModel.load(tmp_path).scores(graph), model.scores(graph), 1e-5)
    record = json.loads((tmp_path / "cost-model.json").read_text())
    record["settings"]["width"] = 8
    (tmp_path / "cost-model.json").write_text(json.dumps(record))
    with pytest.raises(relay_gym.Error, match="damaged"):
        CostModel.load(tmp_path)


def test_what_cannot_be_learnt_or_scored(model, tmp_path):
    unlabelled = find_files(shared("tpugraphs"), split="test")
    tile = read(shared("tpugraphs/derived/tile/copy.24_715d6c5d784f9262.npz"))
    with pytest.raises(relay_gym.Error, match="unlabelled"):
        cost_model.fit(unlabelled)
    with pytest.raises(relay_gym.Error, match="unlabelled"):
        list(cost_model.evaluate(model, unlabelled))
    with pytest.raises(relay_gym.Error, match="choose one collection"):
        cost_model.fit([tile, find_files(SHIPPED)[0]])
    with pytest.raises(relay_gym.Error, match="is a tile file"):
        model.scores(tile)
    with pytest.raises(relay_gym.Error, match="device"):
        cost_model.fit([tile], TINY, device="abacus")
    assert model.scores(read(write(tmp_path / "g.npz", layout_arrays(3, 0)))).tolist() == [0]


def test_the_submission_has_kaggles_ids_and_original_rows(model, tmp_path):
    with pytest.warns(Notice, match="3 of 15 graphs"):
        tiles = cost_model.fit(find_files(shared("tpugraphs/derived/tile")), TINY)
    files = find_files(shared("tpugraphs"), split="test")
    assert cost_model.write_submission([model, tiles], files, tmp_path / "out.csv") == 7
    ours, sample = (
        dict(csv.reader(path.read_text().splitlines()))
        for path in (tmp_path / "out.csv", shared("tpugraphs/sample_submission.csv"))
    )
    assert ours.pop("ID") == sample["ID"]
    for file, (name, text) in zip(files, ours.items(), strict=True):
        rows, graph = [int(row) for row in text.split(";")], file.load()
        assert len(set(rows)) == len(rows) == len(sample[name].split(";"))
        scores = (tiles if graph.kind == "tile" else model).scores(graph)[graph.config_of_row]
        if graph.kind == "layout":
            assert scores[rows].tolist() == sorted(scores)
        elif graph.num_configs >= 5:
            assert len(set(graph.config_of_row[rows])) == 5
            assert scores[rows].tolist() == sorted(tiles.scores(graph))[:5]
    assert any(5 <= (g := f.load()).num_configs < g.num_rows and g.kind == "tile" for f in files)


def cli_json(*arguments):
    """In this process, which has paid for importing PyTorch already."""
    result = CliRunner().invoke(
        build_app(), [*map(str, arguments), "--json"], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_commands_on_real_files(tmp_path):
    data = shared("tpugraphs/npz/layout/xla/default")
    options = ("--steps", 3, "--width", 8, "--layers", 1)
    [trained] = cli_json("tpugraphs", "train", data, "--out", tmp_path, *options)
    graph, mean = cli_json("tpugraphs", "eval", tmp_path, shared("tpugraphs"))
    assert (graph["split"], graph["configs"], trained["train_graphs"]) == ("valid", 1000, 1)
    for name in ("kendall_tau", "slowdown@1", "slowdown@5", "slowdown@10", "ordered_pair_accuracy"):
        assert mean[name] == pytest.approx(trained[name])
    assert (tmp_path / "eval.png").read_bytes().startswith(b"\x89PNG")
    with pytest.warns(Notice, match="4 files fit no model"):
        cli_json("tpugraphs", "predict", tmp_path, shared("tpugraphs"), "--out", tmp_path / "a.csv")
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 4


@pytest.mark.slow
def test_the_agent_learns_from_rewards(tmp_path):
    train(runs.Settings.of("Layout-v0", steps=3000), tmp_path)
    results = evaluate_run(tmp_path, episodes=32)
    assert results["mean_return"] > results["baseline_return"] + 0.15
