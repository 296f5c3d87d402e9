import json

import numpy as np
import pytest

import relay_gym
from relay_gym.benchmarks.tpugraphs import find_files, read
from relay_gym.benchmarks.tpugraphs.copies import Copies
from relay_gym.benchmarks.tpugraphs.families import FAMILIES, family_network, small_network
from relay_gym.benchmarks.tpugraphs.features import layout_arrays
from relay_gym.benchmarks.tpugraphs.layouts import Layout, lay_out, layouts_of
from relay_gym.benchmarks.tpugraphs.preprocess import signed_log, subgraph
from relay_gym.benchmarks.tpugraphs.recording import draw_layouts, record
from relay_gym.benchmarks.tpugraphs.sequences import time_layouts, without_drift
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.reference import bind, random_inputs
from support import cli, cli_json, shared


def mixed_network():
    builder = GraphBuilder()
    x = builder.input("x", (1, 4, 6, 5))
    weight = builder.parameter("w", (4, 4, 3, 1))
    y = builder.call("nn.conv2d", x, weight, padding=(1, 0))
    y = builder.call("nn.bias_add", builder.call("add", y, x), builder.parameter("b", (4,)))
    y = builder.call("nn.batch_flatten", builder.call("nn.conv2d", y, weight))
    return builder.build([builder.call("nn.dense", y, builder.constant(np.eye(3, 80, dtype="f4")))])


@pytest.mark.parametrize("graph", [mixed_network(), *map(small_network, (4, 11, 15))])
def test_a_layout_does_not_change_the_function(graph):
    rng = np.random.default_rng(0)
    arrays = bind(graph, random_inputs(graph))
    [expected] = relay_gym.evaluate(graph, arrays)
    choices = {at: found for at, node in enumerate(graph.nodes) if (found := layouts_of(node))}
    for _ in range(8):
        layouts = {at: found[rng.integers(len(found))] for at, found in choices.items()}
        variant, sources = lay_out(graph, layouts)
        arguments = zip(variant.inputs + variant.parameters, sources, strict=True)
        given = {value.name: arrays[name].transpose(axes) for value, (name, axes) in arguments}
        [output] = relay_gym.evaluate(variant, given)
        np.testing.assert_allclose(output, expected, atol=1e-5 * abs(expected).max())


def test_columns_mean_what_they_do_upstream():
    name = "tpugraphs/npz/layout/xla/default/test/cd708819d3f5103afd6460b15e74eaf3.npz"
    real = read(shared(name))
    dot = real.configurable[0]
    builder = GraphBuilder()
    y = builder.call("nn.dense", builder.input("x", (512, 8)), builder.parameter("w", (512, 8)))
    builder.call("nn.relu", y)
    arrays = layout_arrays(builder.build(), [{0: Layout((1, 0), (1, 0), (0, 1))}])
    used = [*range(37), *range(134, 140)]
    np.testing.assert_array_equal(arrays["node_feat"][y.id, used], real.node_features[dot, used])
    assert arrays["node_opcode"][y.id] == real.opcodes[dot]
    assert arrays["edge_index"].tolist() == [[2, 0], [2, 1], [3, 2]]
    assert arrays["node_config_feat"][0, 0].tolist() in real.configs(slice(None))[:, 0].tolist()


def test_record_writes_a_collection(tmp_path):
    relay_gym.save(mixed_network(), tmp_path / "mixed.relay")
    options = ("--out", tmp_path, "--configs", 4, "--seconds", 0.002)
    [line] = cli_json("tpugraphs", "record", tmp_path / "mixed.relay", *options)
    [file] = find_files(tmp_path)
    graph = file.load()
    assert (file.collection, file.split, file.name) == ("layout-cpu-local", "train", "mixed")
    assert (len(graph.measured), len(graph.configurable), graph.widths) == (4, 3, (140, 18))
    assert graph.runtimes.min() == pytest.approx(line["best_ms"] * 1e6, abs=1)
    assert "holds a recording already" in cli("tpugraphs", "record", *options, status=2).stderr


def test_a_graph_without_layouts(tmp_path):
    builder = GraphBuilder()
    builder.call("nn.relu", builder.input("x", (2,)))
    with pytest.raises(relay_gym.Error, match="no layout to choose"):
        record(builder.build(), tmp_path / "g.npz")


def test_the_shipped_collection():
    files = find_files("tpugraphs://layout-cpu-shipped")
    notes = json.loads((files[0].path.parents[1] / "recording.json").read_text())["graphs"]
    assert len(files) >= 24 and sum(file.path.stat().st_size for file in files) < 2e6
    assert {file.split for file in files} == {"train", "valid", "test"}
    networks = [small_network(int(file.name.removeprefix("net"))) for file in files]
    assert len(set(networks)) == len(files)
    for file, network in zip(files, networks, strict=True):
        graph = file.load()
        assert graph.num_nodes == len(network.values)
        spread = graph.runtimes.max() / graph.runtimes.min() - 1
        assert spread > 10 * notes[f"{file.split}/{file.name}"]["noise"]


def test_a_sequence_of_kernels_computes_the_graph():
    graph = family_network("gated", 0)
    timings, outputs = time_layouts(graph, draw_layouts(graph, 6, 0))
    [expected] = relay_gym.evaluate(graph, bind(graph, random_inputs(graph)))
    np.testing.assert_allclose(outputs, [expected] * 6, atol=1e-5 * abs(expected).max())
    assert timings.shape == (2, 6) and timings.min() > 0


def test_the_machines_pace_is_divided_out():
    rng = np.random.default_rng(0)
    truth, turns = rng.uniform(1, 2, 200), np.concatenate([rng.permutation(200) for _ in range(4)])
    pace = np.repeat(rng.uniform(1, 1.5, 10), 80)
    errors = np.log(without_drift(turns, truth[turns] * pace) / truth)
    assert errors.std() < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_the_copies_read_from_a_file_are_those_that_were_timed(family):
    [file] = find_files(f"tpugraphs://layout-cpu-families/{FAMILIES[family]}/{family}000")
    network, graph = family_network(family, 0), file.load()
    drawn = draw_layouts(network, 8, [0, list(FAMILIES).index(family)])
    settings = graph.configs(range(8))
    assert np.array_equal(settings, layout_arrays(network, drawn)["node_config_feat"])
    copies = Copies.of(subgraph(graph, np.arange(graph.num_nodes)), signed_log(settings))
    added = [len(lay_out(network, layouts)[0].nodes) - len(network.nodes) for layouts in drawn]
    assert copies.counts.sum((1, 2)).tolist() == added


def test_the_shipped_families():
    files = find_files("tpugraphs://layout-cpu-families")
    assert len(files) >= 300 and sum(file.path.stat().st_size for file in files) < 5e6
    assert {(f.name.rstrip("0123456789"), f.split) for f in files} == set(FAMILIES.items())


@pytest.mark.slow
def test_recording_families_resumes(tmp_path):
    command = ("tpugraphs", "record", "--families", "--out", tmp_path, "--configs")
    [first] = cli_json(*command, 2, "--graphs", 1)
    [second] = cli_json(*command, 2, "--graphs", 2)
    assert [str(file.path) for file in find_files(tmp_path)] == [first["file"], second["file"]]
    assert "holds another recording" in cli(*command, 3, status=2).stderr
