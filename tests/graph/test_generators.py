import hashlib
import itertools
from collections import Counter

import pytest

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.compilers.backends.running import infer_types, rewriting_passes
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.construction import get_vocabulary
from relay_gym.graph.diversity import Diversity
from relay_gym.graph.generators import GENERATORS, generate, generate_graph
from relay_gym.graph.operators import OPSETS, get_opset


def first(count, *arguments, **options):
    return list(itertools.islice(generate(*arguments, **options), count))


def measured(graphs, opset):
    diversity = Diversity(get_opset(opset))
    for graph in graphs:
        diversity.add(graph)
    return diversity


@pytest.mark.parametrize("name", GENERATORS)
def test_graph_n_depends_on_n_alone(name):
    forwards = [generate_graph(name, index) for index in range(6)]
    assert [generate_graph(name, index) for index in range(6)[::-1]] == forwards[::-1]
    assert len(set(forwards)) == 6


def test_constrained_graphs_are_full_connected_and_cover_every_operator():
    samples = first(60, "constrained")
    assert {(len(s.graph.nodes), len(s.graph.inputs), s.error) for s in samples} == {(32, 1, "")}
    assert set(measured((s.graph for s in samples), "all").uses) == set(OPSETS["all"])


@pytest.fixture(scope="module")
def untidy():
    return [sample.graph for sample in first(80, opset="all-v1")]


def test_all_v1_covers_its_operators_and_dtypes(untidy):
    assert untidy[:3] == [sample.graph for sample in first(3, "untidy", opset="all-v1")]
    assert {len(graph.nodes) for graph in untidy} == {32}
    assert set(measured(untidy, "all-v1").uses) == set(OPSETS["all-v1"])
    assert len(OPSETS["all-v1"]) == 176
    dtypes = [{node.dtype for node in graph.nodes} for graph in untidy]
    assert set.union(*dtypes) == set(get_vocabulary("all-v1").bounds.dtypes)
    assert sum(len(some) > 1 for some in dtypes) > 60
    assert all(relay_gym.parse(relay_gym.to_relay(graph)) == graph for graph in untidy)


def test_untidy_graphs_feed_passes(untidy):
    def has_dead_code(graph):
        used = {v.id for v in itertools.chain(graph.outputs, *(n.inputs for n in graph.nodes))}
        return any(used.isdisjoint(value.id for value in node.outputs) for node in graph.nodes)

    def has_parallel_branches(graph):
        pairs = [(a, b) for a, b in itertools.pairwise(graph.nodes) if a.op == b.op and a.inputs]
        return any(a.inputs[0] == b.inputs[0] and a.inputs[1:] != b.inputs[1:] for a, b in pairs)

    assert sum(map(has_dead_code, untidy)) > 40
    assert sum(map(has_parallel_branches, untidy)) > 10
    passes = ["EliminateCommonSubexpr", "FoldConstant"]
    counts = Counter(p for g in untidy[:10] for p in rewriting_passes(g, passes=passes).unwrap())
    assert min(counts[name] for name in passes) >= 5


def test_relax_agrees_on_the_types_of_all_v1(untidy):
    assert {infer_types(graph).verdict for graph in untidy} == {"ok"}


def test_constrained_v1_is_pinned():
    """Graph N is released, as are the choices of all-v1 from which it follows."""
    dataset = get_dataset("generator://constrained-v1")
    nodes = [node for index in range(100) for node in dataset[index].graph.nodes]
    outline = [(n.op, [v.id for v in n.inputs], [str(v.type) for v in n.outputs]) for n in nodes]
    assert hashlib.sha256(repr(outline).encode()).hexdigest()[:16] == "622b85b3374b2d78"


def test_steering_across_graphs_beats_starting_afresh():
    steered = measured((s.graph for s in first(100, opset="common")), "common")
    afresh = measured((first(1, opset="common", seed=s)[0].graph for s in range(100)), "common")
    assert steered.vertex_diversity > afresh.vertex_diversity
    assert steered.edge_diversity > afresh.edge_diversity


def test_most_random_programs_are_ill_typed_and_all_print():
    samples = first(400, "random")
    assert 0 < sum(not sample.error for sample in samples) < 200
    assert all(len(sample.graph.nodes) == 2 for sample in samples if not sample.error)
    assert all(s.graph.nodes[-1].op in relay_gym.to_relay(s.graph) for s in samples)


@pytest.mark.parametrize("model", ["ws", "rn"])
@pytest.mark.parametrize("max_ops", [1, 2, 32])
def test_graphfuzz_mends_shapes(model, max_ops):
    graphs = [s.graph for s in first(20, "graphfuzz", opset="common", model=model, max_ops=max_ops)]
    assert all(len(graph.nodes) >= max_ops for graph in graphs)
    assert {node.op for graph in graphs for node in graph.nodes} <= set(OPSETS["common"])


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_every_generator_works_in_every_dtype(name, dtype):
    samples = first(60, name, max_ops=12, bounds={"dtypes": [dtype]})
    assert {sample.graph.inputs[0].dtype for sample in samples} == {dtype}


def test_the_measures_follow_their_definitions():
    builder = GraphBuilder()
    x = builder.input("x", (2, 3))
    y = builder.call("nn.leaky_relu", builder.call("nn.leaky_relu", x, alpha=0.1), alpha=0.2)
    builder.call("nn.softmax", builder.call("nn.softmax", y, axis=0), axis=1)
    diversity = measured([builder.build()], "common")
    assert diversity.op_coverage == 2 / 22
    assert diversity.vertex_diversity == pytest.approx((1 / 1024 + 2 / 1024) / 22)
    assert diversity.edge_diversity == 3 / 22**2


def test_common_has_the_sizes_of_gencog():
    sizes = {op.name: op.configurations for op in get_opset("common") if op.configurations != 1024}
    assert sizes == {
        **dict.fromkeys(("add", "subtract", "multiply", "maximum", "minimum", "concatenate"), 2048),
        "reshape": 9216,
        "nn.conv1d": 576,
        "nn.conv2d": 4608,
        "nn.max_pool2d": 3840,
        "nn.avg_pool2d": 4096,
        "nn.pad": 512,
        "nn.batch_norm": 3072,
        "nn.dense": 48,
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"generator": "gencog"}, "Valid: constrained, random, graphfuzz"),
        ({"generator": "graphfuzz", "model": "er"}, "Valid: ws, rn"),
        ({"model": "ws"}, "only the graphfuzz generator"),
        ({"max_ops": 0}, "max_ops must be"),
        ({"bounds": {"ranks": 3}}, "Did you mean 'rank'"),
        ({"opset": "nn.conv3d", "bounds": {"rank": 3}}, "no operator of the set"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(relay_gym.Error, match=cause):
        generate(**options)
