import itertools
import pickle
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relay_gym
from relay_gym.core.errors import TypeCheckError
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.choices import Bounds
from relay_gym.graph.construction import Construction, get_vocabulary
from relay_gym.graph.generators import generate
from relay_gym.graph.operators import OPERATORS, OPSETS, Operator, get_opset, register_operator
from relay_gym.graph.reference import bind, evaluate_exactly, random_inputs
from torch_reference import torch_evaluate


def single(op, *shapes, dtype="float32", **attrs):
    builder = GraphBuilder()
    operands = [builder.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
    return builder.build(builder.add(op, *operands, **attrs))


@pytest.mark.parametrize("name", OPSETS["all"])
def test_the_reference_agrees_with_pytorch(name):
    bounds = {"dim": 6, "dtypes": ["float32", "int32", "bool"]}
    for sample in itertools.islice(generate(opset=[name], max_ops=1, bounds=bounds), 40):
        graph = sample.graph
        arguments = bind(graph, random_inputs(graph))
        results = zip(
            evaluate_exactly(graph, arguments), torch_evaluate(graph, arguments), strict=True
        )
        for value, (ours, theirs) in zip(graph.outputs, results, strict=True):
            assert ours.shape == theirs.shape == value.shape
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, err_msg=str(graph.nodes))


@given(
    bounds=st.builds(
        Bounds,
        rank=st.integers(1, 6),
        dim=st.integers(1, 40),
        kernel=st.integers(1, 4),
        stride=st.integers(1, 3),
        padding=st.integers(0, 3),
        variadic=st.integers(1, 5),
        size=st.sampled_from([1, 2, 7, 60, 4096]),
        dtypes=st.sampled_from([("float16",), ("int8", "bool"), ("float64", "uint8")]),
    ),
    seed=st.integers(0, 1 << 30),
    opset=st.sampled_from(["all", "all-v1"]),
)
def test_every_sequence_of_options_is_well_typed_and_within_the_bounds(bounds, seed, opset):
    rng, construction = random.Random(seed), Construction(get_vocabulary(opset, bounds), 40)
    while construction.choice:
        options = construction.choice.options
        construction.take(rng.choice([options[-1], rng.choice(options[len(options) > 1 :])]))
    graph = construction.graph()
    assert len(graph.nodes) == 40
    assert all(len(v.shape) <= bounds.rank and v.size <= bounds.size for v in graph.values)

    def check_shapes(node, operands, results):
        assert [result.shape for result in results] == [value.shape for value in node.outputs]
        return results

    evaluate_exactly(graph, bind(graph, random_inputs(graph)), check_shapes)


@pytest.mark.parametrize(
    ("newshape", "expected"),
    [
        ((4, 0, 2), (4, 3, 2)),
        ((6, 1, -1), (6, 1, 4)),
        ((2, -2, 1), (2, 3, 4, 1)),
        ((-3, 4), (6, 4)),
        ((-4, 1, 2, -2), (1, 2, 3, 4)),
        ((2, -4, -1, 3, -2), (2, 1, 3, 4)),
    ],
)
def test_reshape_reads_relays_special_values(newshape, expected):
    assert single("reshape", (2, 3, 4), newshape=newshape).outputs[0].shape == expected


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "cause"),
    [
        ("add", [(2, 3), (4,)], {}, "do not broadcast"),
        ("add", [(2,)], {}, "takes 2 operands"),
        ("nn.softmax", [(2,)], {"axis": 1}, "axis 1 is out of range"),
        ("nn.softmax", [(2,)], {"axes": 0}, "Did you mean 'axis'"),
        ("nn.softmax", [(2,)], {"axis": "last"}, "axis must be a whole number"),
        ("reshape", [(2, 3)], {}, "newshape is required"),
        ("reshape", [(2, 3)], {"newshape": (-1, -1)}, "does not hold 6 elements"),
        ("nn.conv2d", [(1, 3, 4), (1, 3, 1, 1)], {}, "rank 4"),
        ("nn.conv2d", [(1, 3, 4, 4), (1, 2, 1, 1)], {}, "takes 2 channels"),
        ("nn.conv2d", [(1, 3, 4, 4), (1, 3, 5, 5)], {}, "would have the shape"),
        ("nn.conv2d", [(1, 3, 4, 4), (2, 3, 1, 1)], {"channels": 5}, "channels must be 2"),
        ("nn.conv2d", [(1, 3, 4, 4), (2, 3, 1, 1)], {"data_layout": "NCHC"}, "layout 'NCHC'"),
        ("nn.max_pool2d", [(1, 3, 4, 4)], {"pool_size": 2, "strides": 0}, "at least 1"),
        ("nn.upsampling", [(1, 3, 4, 4)], {"scale_h": 2, "scale_w": 2, "layout": "N"}, "layout"),
        ("transpose", [(2, 3)], {"axes": (0, 0)}, "named twice"),
    ],
)
def test_a_type_error_names_its_cause(op, shapes, attrs, cause):
    with pytest.raises(TypeCheckError, match=cause):
        single(op, *shapes, **attrs)


def test_type_rules_hold_beyond_the_bounds():
    graph = single("nn.conv2d", (8, 3, 224, 224), (64, 3, 7, 7), strides=2, padding=3)
    assert graph.outputs[0].shape == (8, 64, 112, 112)


def test_round_sends_ties_away_from_zero_and_integers_divide_towards_it():
    [rounded] = relay_gym.evaluate(single("round", (4,)), {"x0": [0.5, 1.5, 2.5, -0.5]})
    assert rounded.tolist() == [1, 2, 3, -1]
    graph = single("divide", (2,), (2,), dtype="int32")
    assert relay_gym.evaluate(graph, {"x0": [-7, 7], "x1": [2, -2]})[0].tolist() == [-3, -3]


def test_operator_sets():
    assert len(get_opset("common")) == 22
    assert "nn.matmul" not in OPSETS["common"]
    assert get_opset("common, nn.matmul")[-1] is OPERATORS["nn.matmul"]
    assert get_opset([OPERATORS["all"]]) == (OPERATORS["all"],) != get_opset(["all"])
    assert pickle.loads(pickle.dumps(OPERATORS["add"])) is OPERATORS["add"]
    with pytest.raises(relay_gym.Error, match=r"Did you mean 'common'\? Valid: common, all"):
        get_opset("comon")


def test_a_users_operator_hides_any_built_in_one_and_no_trace_takes_it_for_that():
    register_operator(Operator("add", np.subtract, operands=2))
    try:
        assert relay_gym.evaluate(single("add", (), ()), {"x0": 3, "x1": 1}) == [2]
        with pytest.raises(relay_gym.Error, match="built-in operator add is needed"):
            relay_gym.trace(lambda x: x + x, np.ones(2))
    finally:
        OPERATORS.unregister("add")


def test_narrow_indices_may_point_into_a_longer_axis():
    builder = GraphBuilder()
    x, index = builder.input("x", (200,)), builder.constant(np.array([-1], "int8"))
    builder.call("scatter_elements", x, index, builder.constant(np.ones(1, "float32")))
    [result] = relay_gym.evaluate(builder.build(), {"x": np.zeros(200, "float32")})
    assert np.flatnonzero(result).tolist() == [199]
