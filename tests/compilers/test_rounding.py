"""The comparison with the reference, with NumPy at the declared precision as the compiler."""

import numpy as np
import pytest
from spoiling import rounded_at_every_step

from relay_gym.compilers.oracle.comparison import Expectation, choose_arguments, judge
from relay_gym.graph.generators import generate_graph
from relay_gym.graph.reference import evaluate, trace
from relay_gym.graph.text import parse


def program(body, dtype="float32", shape="(4)"):
    return parse(f"def @main(%x: Tensor[{shape}, {dtype}]) {{ {body} }}")


def test_rounding_alone_is_never_a_fault_and_most_elements_are_judged():
    verdicts, bounded = [], []
    for index in range(60):
        graph = generate_graph("constrained", index)
        expected = Expectation(graph, choose_arguments(graph))
        verdicts.append(expected.judge(rounded_at_every_step(graph, expected.arguments)).verdict)
        allowed = expected.bounds(1).allowed
        bounded += [np.isfinite(allowed[value.id]).mean() for value in graph.outputs]
    assert "wrong-result" not in verdicts
    assert verdicts.count("ok") > 50
    assert np.mean(bounded) > 0.8


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 0.1), ("float32", 2e-5), ("float64", 1e-11)]
)
def test_a_small_error_in_one_element_is_a_fault(dtype, error):
    graph = program("multiply(exp(%x), add(%x, %x))", dtype)
    arguments = choose_arguments(graph)
    [output] = evaluate(graph, arguments)
    assert judge(graph, arguments, [output]).verdict == "ok"
    output[2] *= 1 + error
    verdict, message = judge(graph, arguments, [output])
    assert verdict == "wrong-result"
    assert "1 of 4 elements: at [2]" in message


@pytest.mark.parametrize(
    ("body", "dtype", "first"),
    [
        ("floor(multiply(%x, 10f))", "float32", 0.3),
        ("round(multiply(%x, 5f))", "float32", 0.1),
        ("cast(greater(multiply(%x, %x), 0.01f), dtype='float32')", "float32", 0.1),
        ("cast(cast(multiply(%x, 10f), dtype='int32'), dtype='float32')", "float32", 0.3),
        ("cast(cast(%x, dtype='int8'), dtype='float32')", "float32", 300),
        ("tan(multiply(%x, 2f))", "float32", np.pi / 4),
        ("divide(1f, subtract(multiply(%x, 10f), 1f))", "float32", 0.1),
        ("subtract(add(%x, 0.25f), %x)", "float32", 1e8),
        ("multiply(%x, %x)", "int32", 1 << 20),
    ],
)
def test_a_difference_is_excused_only_in_the_element_that_is_in_doubt(body, dtype, first):
    graph = program(body.replace("'", '"'), dtype, "(2)")
    arguments = {"x": np.array([first, 1.234], dtype)}
    [output] = evaluate(graph, arguments)
    assert judge(graph, arguments, [_moved(output, 0)]).verdict == "inconclusive"
    assert judge(graph, arguments, [_moved(output, 1)]).verdict == "wrong-result"


def _moved(array, index):
    moved = array.copy()
    moved[index] += 1 + abs(moved[index]) // 2
    return moved


@pytest.mark.parametrize(
    ("body", "dtype", "first", "strict", "verdict"),
    [
        ("nn.relu(log(%x))", "float32", -1, True, "wrong-result"),
        ("nn.relu(log(%x))", "float32", -1, False, "ok"),
        ("divide(multiply(%x, %x), %x)", "float16", 300, True, "inconclusive"),
        ("add(log(%x), %x)", "float32", 0, False, "wrong-result"),
    ],
)
def test_what_follows_from_a_nan_or_an_infinity(body, dtype, first, strict, verdict):
    graph = program(body, dtype, "(2)")
    expected = Expectation(graph, {"x": np.array([first, 2], dtype)}, strict_nan=strict)
    [output] = evaluate(graph, expected.arguments)
    assert expected.judge([output]).verdict == "ok"
    for anything in (0, np.inf):
        output[0] = anything
        assert expected.judge([output]).verdict == verdict
    assert expected.share_judged([output]) == (1 if verdict == "wrong-result" else 0.5)
    assert expected.judge([_moved(output, 1)]).verdict == "wrong-result"


def test_a_subnormal_result_may_be_flushed_to_zero():
    graph, arguments = program("exp(%x)", shape="(1)"), {"x": np.array([-95], "float32")}
    assert judge(graph, arguments, [np.zeros(1, "float32")]).verdict == "ok"


def test_errors_that_all_point_one_way_do_not_average_out():
    graph = program("mean(subtract(exp(%x), 2.7f))", shape="(10000)")
    arguments = {"x": np.ones(10000, "float32")}
    rounded_up = np.nextafter(np.float32(np.e), np.float32(3)) - np.float32(2.7)
    assert judge(graph, arguments, [np.array(rounded_up)]).verdict == "ok"


def test_a_float16_normalisation_of_one_element_is_still_judged():
    graph = program("nn.layer_norm(%x, %x, %x, center=False)", "float16", "(1)")
    arguments = {"x": np.array([1.2], "float16")}
    assert judge(graph, arguments, [arguments["x"]]).verdict == "wrong-result"


def test_a_nan_where_the_reference_has_a_number_is_a_fault():
    graph = program("exp(%x)")
    outputs = [np.full(4, np.nan, "float32")]
    assert judge(graph, choose_arguments(graph), outputs).verdict == "wrong-result"


def test_an_output_that_only_overflows_is_inconclusive():
    graph = program("exp(add(%x, 100f))")
    arguments = choose_arguments(graph)
    assert judge(graph, arguments, evaluate(graph, arguments)).verdict == "inconclusive"


def test_shape_dtype_and_count_are_checked():
    graph = program("nn.relu(%x)")
    arguments = choose_arguments(graph)
    [right] = evaluate(graph, arguments)
    for outputs in ([right[None]], [right.astype("float64")], [], [right, right]):
        assert judge(graph, arguments, outputs).verdict == "wrong-result"


def test_inputs_keep_the_graph_finite_and_have_both_signs_if_they_can():
    graph = program("sqrt(add(%x, %x))", shape="(50)")
    assert all(np.isfinite(x).all() for x in trace(graph, choose_arguments(graph)))
    assert choose_arguments(program("nn.relu(%x)", shape="(50)"))["x"].min() < 0
