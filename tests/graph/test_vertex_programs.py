import numpy as np
import pytest
import torch
from torch.nn import functional as F

import relay_gym
from relay_gym import trace
from relay_gym.graph.tracing import EdgeList, TraceError, relay

# Vertex 0 only sends, vertex 5 is alone, one edge repeats and one is a loop.
SOURCES, DESTINATIONS, VERTICES = [0, 0, 1, 2, 3, 3, 4, 0], [1, 2, 2, 3, 3, 4, 2, 1], 6
EDGES = EdgeList(SOURCES, DESTINATIONS, VERTICES)
COUNTS = torch.zeros(VERTICES, VERTICES).index_put_(
    (torch.tensor(DESTINATIONS), torch.tensor(SOURCES)), torch.tensor(1.0), accumulate=True
)

both = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def data(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape or (VERTICES, 4), np.float32)


def check(program, convert, wanted, runs=(relay_gym.evaluate,)):
    """`wanted` is the result on `data(2)`, traced or not."""
    graph = trace(program, convert(data(1)))
    for got in [program(convert(data(2))).array, *(run(graph, {"x": data(2)})[0] for run in runs)]:
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    return graph


@both
@pytest.mark.parametrize("how", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("edges", [EDGES, EdgeList([], [], VERTICES)], ids=["edges", "none"])
def test_an_aggregate_matches_a_loop_and_is_zero_without_edges(convert, how, edges):
    x, wanted = data(2), np.zeros((VERTICES, 4))
    for vertex in set(edges.destinations):
        messages = x[edges.sources[edges.destinations == vertex]] - x[vertex]
        wanted[vertex] = getattr(np, how)(messages, axis=0)
    check(lambda x: getattr(edges, how)(edges.source(x) - edges.destination(x)), convert, wanted)


@both
def test_a_gcn_layer_matches_plain_pytorch(convert):
    weight, norm = data(3, 4, 3), COUNTS.sum(1).clamp(min=1).rsqrt()
    wanted = (norm[:, None] * COUNTS * norm) @ torch.from_numpy(data(2) @ weight)
    weight, norm = convert(weight), convert(norm.numpy())

    def gcn(x):
        return EDGES.sum(EDGES.source(x) @ weight * EDGES.source(norm)) * EDGES.destination(norm)

    graph = check(gcn, convert, wanted, (relay_gym.evaluate, relay_gym.run))
    assert {"take", "scatter_elements"} <= {node.op for node in graph.nodes}
    assert [value.name for value in graph.parameters] == ["weight", "norm"]


@both
def test_a_gat_layer_matches_plain_pytorch(convert):
    weights = data(3, 4, 3), data(4, 3), data(5, 3)
    weight, left, right = map(torch.from_numpy, weights)
    h = torch.from_numpy(data(2)) @ weight
    scores = F.leaky_relu((h @ left)[None] + (h @ right)[:, None], 0.25) + COUNTS.log()
    wanted = scores.softmax(1).nan_to_num() @ h
    weight, left, right = map(convert, weights)
    leaky_relu = relay.nn.leaky_relu if convert is np.asarray else torch.nn.LeakyReLU(0.25)

    def gat(x):
        source, destination = EDGES.source(x @ weight), EDGES.destination(x @ weight)
        return EDGES.sum(EDGES.softmax(leaky_relu(source @ left + destination @ right)) * source)

    check(gat, convert, wanted, (relay_gym.evaluate, relay_gym.run))


@both
def test_a_results_kind_is_inferred_from_its_operands(convert):
    library = np if convert is np.asarray else torch

    def program(x):
        source, destination = EDGES.source(x), EDGES.destination(x)
        edge, parameter = EDGES.edge(convert(data(0, 8))), EDGES.parameter(x[0])
        kinds = {
            "source": [source * source, x[0] * source, library.exp(source), source + parameter],
            "destination": [
                2 - destination,
                destination.sum(-1),
                EDGES.max(edge),
                destination[:, :2],
            ],
            "edge": [
                source + destination,
                edge * source,
                library.concatenate([source, destination], 1),
            ],
            "parameter": [parameter * 2, parameter + x[1]],
        }
        for kind, values in kinds.items():
            assert [value.kind for value in values] == [kind] * len(values)
        return kinds["edge"]

    graph = trace(program, convert(data(1)))
    assert [value.shape for value in graph.outputs] == [(8, 4), (8, 4), (8, 8)]


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (lambda x: EDGES.source(x[:3]), "one row for each vertex"),
        (lambda x: EDGES.edge(x), "one row for each edge"),
        (lambda x: EDGES.source(x).sum(), "one row for each vertex"),
        (lambda x: EDGES.sum(x), "can be aggregated"),
        (lambda x: EDGES.source(EDGES.edge(EDGES.source(x))), "aggregate it first"),
        (lambda x: EDGES.source(x) + EdgeList([0], [1], 6).source(x), "different edge lists"),
    ],
)
def test_a_misused_kind_is_refused(program, named):
    with pytest.raises(TraceError, match=named):
        trace(program, data(0))


@pytest.mark.parametrize(
    "ends", [([0], [6]), ([-1], [0]), ([0.5], [1]), ([0, 1], [1]), ([[0]], [[1]])]
)
def test_a_bad_edge_list_is_refused(ends):
    with pytest.raises(relay_gym.Error, match=r"sources|destinations"):
        EdgeList(*ends, 6)
