"""The outside Relay programs, in the reference and on both back ends."""

import functools
import json

import numpy as np
import pytest
from real_relay import require_relay

import relay_gym
from relay_gym.compilers.backends.running import infer_types
from relay_gym.core.errors import Notice, TypeCheckError
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.reference import random_inputs
from support import shared

FORMS = ["astext", "dotted-name", "fused", "let-form", "no-header", "spans", "windows"]
MODELS = {"dqn": 18, "mlp": 10, "mobilenet": 1000, "resnet18": 1000, "squeezenet": 1000}
MODELS["vgg11"] = 1000
BATCHES = 4

# The one TVM fault here. Relax accepts center=False and scale=False for these operators, and
# then applies beta and gamma all the same. The test holds it to exactly that wrong result.
RELAX_IGNORES_FLAGS = ("nn.group_norm", "nn.instance_norm", "nn.layer_norm")


@pytest.fixture(params=["reference", "relax", pytest.param("relay", marks=pytest.mark.slow)])
def run(request):
    if request.param == "relay":
        require_relay()
    if request.param == "reference":
        return relay_gym.evaluate
    return functools.partial(relay_gym.run, backend=request.param, opt_level=0)


def records(name):
    return [json.loads(line) for line in shared(f"relay/{name}.jsonl").read_text().splitlines()]


def array(record):
    return np.array(record["values"], "float32").reshape(record["shape"])


def assert_close(outputs, expected, source=""):
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, wanted, 1e-3, 1e-4, err_msg=source, strict=True)


def side_by_side(graphs):
    """One graph that holds them all, so that they cost one compilation."""
    builder = GraphBuilder()
    return builder.build([output for graph in graphs for output in builder.extend(graph)])


@pytest.mark.parametrize("batch", range(BATCHES))
def test_each_operator_gives_the_recorded_values(run, batch, request):
    cases = records("operators")[batch::BATCHES]
    graphs = [relay_gym.parse(case["source"]) for case in cases]
    data = [
        array(c["inputs"][v.name]) for c, g in zip(cases, graphs, strict=True) for v in g.inputs
    ]
    whole = side_by_side(graphs)
    outputs = iter(run(whole, {v.name: a for v, a in zip(whole.inputs, data, strict=True)}))
    for case, graph in zip(cases, graphs, strict=True):
        found = [next(outputs) for _ in graph.outputs]
        expected = map(array, case["outputs"])
        flags_on = case["source"].replace("=False", "=True")
        on_relax = request.node.callspec.params["run"] == "relax"
        if on_relax and case["operator"] in RELAX_IGNORES_FLAGS and flags_on != case["source"]:
            inputs = {name: array(record) for name, record in case["inputs"].items()}
            expected = relay_gym.evaluate(relay_gym.parse(flags_on), inputs)
        assert_close(found, expected, case["source"])


def valid_programs():
    for case in records("programs"):
        if case["outputs"] is not None:
            types = [(tuple(shape), dtype) for shape, dtype in case["outputs"]]
            yield relay_gym.parse(case["source"]), types


def test_valid_programs_have_the_recorded_types():
    for graph, types in valid_programs():
        assert [value.type for value in graph.outputs] == types
        outputs = relay_gym.evaluate(graph, random_inputs(graph))
        assert [(output.shape, output.dtype.name) for output in outputs] == types
        assert relay_gym.parse(relay_gym.to_relay(graph)) == graph


def test_tvm_infers_the_recorded_types(backend):
    for graph, types in valid_programs():
        assert infer_types(graph, backend).unwrap() == types


def test_invalid_programs_are_refused():
    invalid = [case["source"] for case in records("programs") if case["outputs"] is None]
    assert len(invalid) == 13
    for source in invalid:
        with pytest.raises(
            TypeCheckError, match=r"line \d+, column \d+: nn\.conv2d_transpose"
        ) as e:
            relay_gym.parse(source)
        assert type(e.value) is TypeCheckError


@pytest.mark.parametrize("name", MODELS)
def test_models_have_their_types(backend, name):
    graph = relay_gym.load(shared(f"relay/models/{name}.relay"))
    assert [value.type for value in graph.outputs] == [((1, MODELS[name]), "float32")]
    assert infer_types(graph, backend).unwrap() == [graph.outputs[0].type]
    assert relay_gym.parse(relay_gym.to_relay(graph)) == graph


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "dqn"])
def test_small_models_agree_with_the_reference(backend, name):
    graph = relay_gym.load(shared(f"relay/models/{name}.relay"))
    inputs = random_inputs(graph)
    outputs = relay_gym.run(graph, inputs, backend, opt_level=0)
    assert_close(outputs, relay_gym.evaluate(graph, inputs))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_expected_values(run, form):
    expected = json.loads(shared("relay/forms/expected.json").read_text())
    graph = relay_gym.load(shared(f"relay/forms/{form}.relay"))
    (data,) = graph.inputs
    assert data.name == ("input.1" if form == "dotted-name" else "data")
    assert_close(run(graph, {data.name: array(expected["input"])}), map(array, expected["outputs"]))


def test_weights_that_are_left_out_can_be_supplied(run):
    expected = json.loads(shared("relay/forms/expected.json").read_text())
    with pytest.warns(Notice) as notices:
        graph = relay_gym.load(shared("relay/forms/weights-left-out.relay"))
    assert "parameters: constant_0, constant_1" in str(notices[0].message)
    weights = [c.data for c in relay_gym.load(shared("relay/forms/astext.relay")).constants[:2]]
    inputs = {"data": array(expected["input"]), "constant_0": weights[0], "constant_1": weights[1]}
    assert_close(run(graph, inputs), map(array, expected["outputs"]))
