import functools
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from real_relay import require_relay

import relay_gym
from relay_gym.benchmarks import get_benchmark, get_dataset
from relay_gym.benchmarks.suites import models
from relay_gym.graph.tracing.nesting import leaves
from relay_gym.wrappers import CycleOverBenchmarks

MODELS = [
    "mlp",
    "resnet18",
    "mobilenet-v2",
    "bert-layer",
    "vit-block",
    "lstm-cell",
    "unet",
    "gcn",
    "gat",
]
LARGE = ("resnet18", "mobilenet-v2", "unet")
HEAVY = ("nn.conv2d", "nn.dense", "nn.batch_matmul")


@functools.cache
def model_case(name):
    """The graph, inputs other than those that it was traced on, and PyTorch's outputs."""
    graph = get_benchmark(f"benchmark://models-v0/{name}").graph
    module, examples = models.build(name)
    tensors = [example.flip(-1) * 1.5 for example in examples]
    with torch.no_grad():
        wanted = [output.numpy() for output in leaves(module(*tensors))]
    return graph, {v.name: t.numpy() for v, t in zip(graph.inputs, tensors, strict=True)}, wanted


@pytest.fixture(scope="module")
def kernels():
    return {benchmark.uri: benchmark.graph for benchmark in get_dataset("kernels-v0")}


def test_the_suite_holds_the_nine_models():
    uris = get_dataset("models-v0").benchmark_uris()
    assert sorted(uris) == sorted(f"benchmark://models-v0/{name}" for name in MODELS)


def cases():
    """Compiling a model takes seconds, so the quick tests compile only two."""
    for name, backend in itertools.product(MODELS, ["reference", "relax", "relay"]):
        is_quick = name not in LARGE if backend == "reference" else name in ("mlp", "lstm-cell")
        yield pytest.param(name, backend, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "backend"), list(cases()))
def test_a_model_gives_pytorchs_output(name, backend):
    if backend == "relay":
        require_relay()
    graph, inputs, wanted = model_case(name)
    if backend == "reference":
        got = relay_gym.evaluate(graph, inputs)
    else:
        got = relay_gym.run(graph, inputs, backend)
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(("name", "count"), [("resnet18", 11_689_512), ("mobilenet-v2", 3_504_872)])
def test_a_network_has_its_published_number_of_weights(name, count):
    parameters = model_case(name)[0].parameters
    assert sum(value.size for value in parameters if "running" not in value.name) == count


def test_weights_are_seeded_and_leave_torchs_generator_alone():
    state = torch.get_rng_state()
    module, examples = models.build("gat")
    assert torch.equal(torch.get_rng_state(), state)
    assert relay_gym.trace(module, *examples).content_hash == model_case("gat")[0].content_hash


@pytest.mark.parametrize("name", ["mlp", "gat"])
def test_a_traced_graph_saves_as_relay_text_with_its_weights(name, tmp_path):
    graph = model_case(name)[0]
    relay_gym.save(graph, tmp_path / "model.relay")
    assert relay_gym.load(tmp_path / "model.relay").content_hash == graph.content_hash


@pytest.mark.parametrize("environment", ["GraphBuild-v0", "Optimize-v0"])
def test_a_traced_graph_is_a_benchmark(environment):
    graph = relay_gym.trace(torch.nn.Linear(4, 3), torch.ones(2, 4))
    benchmarks = [graph, "benchmark://kernels-v0/mlp-second"]
    with CycleOverBenchmarks(gymnasium.make(f"relay_gym/{environment}"), benchmarks) as env:
        for benchmark in benchmarks:
            assert env.reset(seed=0)[1]["benchmark"] == get_benchmark(benchmark).uri
            env.step(int(env.get_wrapper_attr("action_masks")().argmax()))


def test_no_kernel_is_repeated_and_every_split_has_all_kinds(kernels):
    assert len(set(kernels.values())) == len(kernels) >= 60
    splits = {
        s: list(get_dataset(f"kernels-v0/{s}").benchmark_uris()) for s in ("train", "valid", "test")
    }
    assert sorted(uri for uris in splits.values() for uri in uris) == sorted(kernels)
    for uris in splits.values():
        used = {node.op for uri in uris for node in kernels[uri].nodes}
        assert {*HEAVY, "nn.softmax", "nn.batch_norm", "nn.max_pool2d"} <= used


def test_kernels_have_the_shapes_of_the_models(kernels):
    def operands(node, uri=""):
        """The shapes without the batch, and with all the output channels."""
        data, weight = (value.shape for value in node.inputs)
        if node.op == "nn.batch_matmul":
            return data[1:], weight[1:]
        return data[1:], (weight[0] * (4 if uri.endswith("-quarter") else 1), *weight[1:])

    graphs = [model_case(name)[0] for name in MODELS]
    real = {operands(node) for graph in graphs for node in graph.nodes if node.op in HEAVY}
    for uri, graph in kernels.items():
        assert {operands(node, uri) for node in graph.nodes if node.op in HEAVY} <= real, uri


@pytest.mark.slow
def test_every_kernel_gives_finite_values_of_ordinary_size(kernels):
    rng = np.random.default_rng(0)
    for uri, graph in kernels.items():
        inputs = {value.name: rng.standard_normal(value.shape) for value in graph.inputs}
        for output in relay_gym.evaluate(graph, inputs):
            assert 1e-3 < output.std() < 10, uri
