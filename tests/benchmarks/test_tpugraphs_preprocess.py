import importlib.util
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tpugraphs_files import layout_arrays, write

import relay_gym
from relay_gym.benchmarks import tpugraphs
from relay_gym.benchmarks.tpugraphs import Scaler, SegmentIndex, read, segment_bounds
from relay_gym.benchmarks.tpugraphs.preprocess import pruned_segments, subgraph
from relay_gym.compilers.runtime import memory
from support import require, shared


@pytest.mark.parametrize(
    ("nodes", "bounds"),
    [(1, [0, 1]), (999, [0, 999]), (1000, [0, 501, 1000]), (3163, [0, 791, 1582, 2373, 3163])],
)
def test_segment_bounds(nodes, bounds):
    assert segment_bounds(nodes).tolist() == bounds


@given(st.integers(1, 5000), st.integers(1, 1200))
def test_segments_cover_the_graph_within_the_threshold(nodes, threshold):
    sizes = np.diff(segment_bounds(nodes, threshold))
    assert sizes.sum() == nodes and sizes.min() > 0 and sizes.max() <= threshold


@pytest.mark.parametrize("threshold", [2, 5, 1000])
def test_every_segment_has_an_index_of_its_own(tmp_path, threshold):
    graphs = [read(write(tmp_path / f"{n}.npz", layout_arrays(n, 3, n))) for n in (12, 7, 20)]
    index = SegmentIndex(graphs, threshold)
    numbers = [
        index(g, config, segment)
        for g, graph in enumerate(graphs)
        for config in range(graph.num_configs)
        for segment in range(len(segment_bounds(graph.num_nodes, threshold)) - 1)
    ]
    assert numbers == list(range(len(index)))
    with pytest.raises(relay_gym.Error, match="config"):
        index(0, 12, 0)


def test_scaler_agrees_with_numpy_and_keeps_constants_finite():
    table = np.random.default_rng(0).normal(1e8, 1e6, (50, 3)).astype(np.float32)
    table[:, 1] = 0.1
    scaler = Scaler.fit(np.split(table, [1, 20]))
    exact = table[:, 0].astype(float)
    np.testing.assert_allclose(scaler(table)[:, 0], (exact - exact.mean()) / exact.std(), atol=1e-5)
    np.testing.assert_allclose(scaler(table + 2)[:, 1], 2, atol=1e-5)
    with pytest.raises(relay_gym.Error, match="3 and 2 wide"):
        Scaler.fit([table, table[:, :2]])


def test_pruning_keeps_configurable_nodes_and_their_neighbours(tmp_path):
    graph = read(write(tmp_path / "g.npz", layout_arrays(12, 2), node_config_ids=[9, 2]))
    [nodes] = pruned_segments(graph)
    part = subgraph(graph, nodes)
    assert nodes.tolist() == [1, 2, 3, 8, 9, 10]
    assert nodes[part.edges].tolist() == [[2, 1], [3, 2], [9, 8], [10, 9]]
    assert nodes[part.configurable].tolist() == graph.configurable[part.columns].tolist() == [9, 2]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 5)), min_size=1, max_size=12))
def test_ordered_pair_accuracy_is_its_definition(pairs):
    right = [a < b for (a, x), (b, y) in itertools.permutations(pairs, 2) if x < y]
    accuracy = tpugraphs.ordered_pair_accuracy(*zip(*pairs, strict=True))
    assert accuracy == pytest.approx(np.mean(right) if right else math.nan, nan_ok=True)


def test_tau_and_slowdown():
    runtimes = [30, 10, 20, 40]
    assert tpugraphs.kendall_tau([1, 2, 3, 4], runtimes) == pytest.approx(1 / 3)
    assert [tpugraphs.slowdown([1, 3, 2, 4], runtimes, k) for k in (1, 2, 10)] == [2, 1, 0]
    assert tpugraphs.kendall_tau([0, 0, 0, 0], runtimes) == 0
    assert tpugraphs.slowdown([0, 0, 0, 0], sorted(runtimes), 1) == 3
    for unlabelled in ([0, 0], [np.nan, np.nan]):
        with pytest.raises(relay_gym.Error, match="unlabelled"):
            tpugraphs.ranking_metrics([1, 2], unlabelled)


@pytest.fixture
def pyg():
    require(importlib.util.find_spec("torch_geometric"), "PyTorch Geometric is not installed")
    from relay_gym.benchmarks.tpugraphs.pyg import TpuGraphsDataset

    return TpuGraphsDataset


def test_pyg_fields_on_real_files(pyg):
    dataset = pyg(shared("tpugraphs"), "layout-xla-default")
    assert dataset.get_idx_split() == {"train": [0], "valid": [1], "test": [2]}
    train, valid, test = dataset
    assert train.edge_index.shape == (2, 4730) and train.op_code.shape == (2774,)
    assert train.config_feats.view(train.num_config, train.num_config_idx, -1).shape == (
        681,
        56,
        18,
    )
    assert len(train.config_idx) == 56 and train.y.min() == 23270598358
    assert train.partptr.tolist() == [0, 925, 1850, 2774]
    assert [int(data.partition_idx) for data in dataset] == [0, 681 * 3, 681 * 3 + 1469 * 4]
    assert test.y.isnan().all()
    assert train.op_feats.mean(0).abs().max() < 1e-4 < valid.op_feats.mean(0).abs().max()
    assert all(data.op_feats.isfinite().all() for data in dataset)
    assert pyg(shared("tpugraphs/npz/tile"))[0].config_feats.shape == (1, 24)


def test_pyg_batches_keep_their_offsets_and_can_be_sampled(pyg):
    from torch_geometric.loader import DataLoader

    dataset = pyg("tpugraphs://layout-cpu-shipped", threshold=8, max_configs=5)
    batch = next(iter(DataLoader(dataset, batch_size=4)))
    assert batch.partition_idx.tolist() == dataset.segment_index.offsets[:4]
    data = batch.to_data_list()[2]
    assert data.y.tolist() == dataset.files[2].load().runtimes[data.config_ids].tolist()
    assert data.num_config == len(data.y) == 5


def test_pyg_collections_do_not_share_a_cache(pyg, tmp_path):
    for seed, search in enumerate(["default", "random"]):
        write(tmp_path / f"npz/layout/xla/{search}/train/same.npz", layout_arrays(seed=seed))
    for seed, search in enumerate(["default", "random"]):
        expected = layout_arrays(seed=seed)["config_runtime"].tolist()
        assert pyg(tmp_path, f"layout-xla-{search}")[0].y.tolist() == expected
    with pytest.raises(relay_gym.Error, match="several collections"):
        pyg(tmp_path)
    with pytest.raises(relay_gym.Error, match="train split"):
        pyg(shared("tpugraphs"), "layout-nlp-random")


def test_more_configurations_than_fit_in_memory_are_refused(monkeypatch):
    graph = tpugraphs.find_files("tpugraphs://layout-cpu-families/valid")[0].load()
    monkeypatch.setattr(memory, "SMALL", 0)
    room = memory.Memory(1 << 30, graph.configs(range(10)).nbytes)
    monkeypatch.setattr(memory, "machine_memory", lambda: room)
    assert len(graph.configs(range(10))) == 10
    with pytest.raises(relay_gym.Error, match=r"11 configurations of .*take fewer"):
        graph.configs(range(11))
