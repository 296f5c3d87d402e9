"""`tpugraphs eval --rows` scores as TpuGraphs' paper does."""

import json
import shutil

import numpy as np
import pytest
from scipy.stats import kendalltau
from typer.testing import CliRunner

import relay_gym
from relay_gym.agents import cost_model
from relay_gym.benchmarks import tpugraphs
from relay_gym.cli import build_app

ROWS = [*range(299, 0, -2)]


@pytest.fixture(autouse=True)
def times(tmp_path, monkeypatch):
    """Those of a file whose last 44 rows repeat earlier configurations, with other times."""
    monkeypatch.chdir(tmp_path)
    cost_model.pretrained_model().save("model")
    file = tpugraphs.find_files("tpugraphs://layout-cpu-families/valid")[0]
    with np.load(file.path) as saved:
        arrays, rows = dict(saved), np.arange(300) % 256
    arrays["node_config_feat"] = arrays["node_config_feat"][rows]
    arrays["config_runtime"] = np.random.default_rng(0).permutation(300) + 100
    (tmp_path / "data").mkdir()
    np.savez("data/net.4x4.npz", **arrays)
    shutil.copy(file.path, "data/other.npz")
    return arrays["config_runtime"]


def evaluated(text):
    with open("rows.json", "w") as file:
        file.write(text)
    command = "tpugraphs eval model data --rows rows.json --max-configs 2 --json"
    result = CliRunner().invoke(build_app(), command.split(), catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_each_row_counts_with_its_own_time(times):
    graph, mean = evaluated(json.dumps({"net.4x4": ROWS}))
    measurements, times = tpugraphs.read("data/net.4x4.npz"), times[ROWS]
    scores = cost_model.pretrained_model().scores(measurements)[measurements.config_of_row[ROWS]]
    assert (graph["configs"], mean["graphs"], "slowdown@5" in mean) == (150, 1, False)
    assert mean["kendall_tau"] == pytest.approx(kendalltau(scores, times).statistic, abs=0.01)
    for k in 1, 10, 100:
        best = times[np.lexsort((-times, scores))[:k]].min()
        assert mean[f"slowdown@{k}"] == pytest.approx(best / times.min() - 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"net.4x4": [0, 300]}', "rows 0 to 299, not 300"),
        ('{"net.4x4": [-1]}', "not -1"),
        ('{"net.4x4": [0.5]}', "no list of row numbers for 'net.4x4'"),
        ('{"net.4x4": [0, 1], "bert": [0, 1]}', "0 graphs have the name 'bert'"),
        ("[0, 1]", "must map"),
        ("{", "not valid JSON"),
    ],
)
def test_a_bad_file_of_rows_is_refused(text, cause):
    with pytest.raises(relay_gym.Error, match=cause):
        evaluated(text)
