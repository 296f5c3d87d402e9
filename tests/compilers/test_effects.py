"""An effect is a real rewrite of that operator by that pass."""

import pytest

import relay_gym
from relay_gym.benchmarks import get_dataset
from relay_gym.envs.build.goals import effects_of

SQUARE = "Tensor[(2, 2), float32]"


def operators(body, name, parameters=f"%x: {SQUARE}, %a: {SQUARE}, %b: {SQUARE}"):
    graph = relay_gym.parse(f"def @main({parameters}) {{ {body} }}")
    return {operator for _, operator in relay_gym.effects(graph, passes=[name])}


def test_effects_name_the_operations_that_a_pass_rewrites_and_no_others():
    body = "(exp(%x), sigmoid(matmul(%x, add(%a, %b))))"
    assert operators(body, "ExpandMatmulOfSum") == {"add", "matmul"}
    assert operators(body, "FastMathTransform") == {"exp"}
    assert operators(body, "EliminateCommonSubexpr") == set()


@pytest.mark.parametrize("twice", ["tanh", "log10", "round", "nn.softmax"])
@pytest.mark.parametrize("operand", ["%x", "%0"])
def test_a_repeated_operation_is_an_effect_only_of_the_pass_that_is_for_it(twice, operand):
    body = f"%0 = matmul(%x, add(%a, %b)); (%0, {twice}({operand}), {twice}({operand}))"
    assert operators(body, "ExpandMatmulOfSum") == {"add", "matmul"}
    assert operators(body, "EliminateCommonSubexpr") == {twice}


def test_an_unused_operation_that_a_pass_drops_is_no_effect():
    assert operators("(exp(tanh(%x)), ones_like(sigmoid(%a)))", "FuseOps") == {"exp", "tanh"}


@pytest.mark.parametrize("shape", ["48, 1, 1, 1", "2, 3, 3, 3", "1, 2, 4, 4"])
def test_a_new_layout_is_an_effect_even_if_the_shapes_stay(shape):
    channels = shape.split(", ")[1]
    weight = f"Tensor[({channels}, {channels}, 1, 1), float32]"
    found = operators(
        "nn.relu(nn.conv2d(%x, %w, kernel_size=[1, 1]))",
        "ConvertLayout",
        f"%x: Tensor[({shape}), float32], %w: {weight}",
    )
    assert found == {"nn.conv2d", "nn.relu"}


def test_a_convolution_that_has_the_layout_already_is_left_alone():
    body = (
        'nn.relu(nn.conv2d(%x, %w, kernel_size=[1, 1], data_layout="NHWC", kernel_layout="HWIO"))'
    )
    types = "%x: Tensor[(1, 4, 4, 2), float32], %w: Tensor[(1, 1, 2, 2), float32]"
    assert operators(body, "ConvertLayout", types) == set()


def test_skipping_passes_that_have_nothing_to_look_at_loses_no_effect():
    dataset = get_dataset("generator://constrained-v1")
    for graph in (dataset[index].graph for index in range(8)):
        assert effects_of(graph) == relay_gym.effects(graph)


@pytest.mark.parametrize("op", ["nn.layer_norm", "nn.group_norm"])
def test_a_float64_norm_keeps_the_effect_that_stored_goals_want_of_it(op):
    groups = ", num_groups=2" * (op == "nn.group_norm")
    graph = relay_gym.parse(
        "def @main(%x: Tensor[(2, 4), float64], %w: Tensor[(4), float64]) {"
        f" {op}(%x, %w, %w{groups}) }}"
    )
    assert ("RewriteDataflowReshape", op) in relay_gym.effects(graph)
