"""Unknown sizes in graphs and in their text."""

import json

import numpy as np
import pytest

import relay_gym
from relay_gym.core.errors import TypeCheckError, UsageError
from relay_gym.graph.sizes import both_sizes, resized, static
from support import shared

FLAT = "def @main(%x: Tensor[(?, 3), float32]) -> Tensor[(?), float32] {reshape(%x, newshape=[-1])}"


def named(batch="batch"):
    builder = relay_gym.GraphBuilder()
    x = builder.input("x", (4, 7, 3), symbols=(batch, "se*/q", ""))
    builder.call("nn.dense", x, builder.parameter("w", (5, 3)))
    return builder.build()


def test_a_question_mark_has_the_size_2_unless_it_is_given():
    assert relay_gym.parse(FLAT).outputs[0].shape == (6,)
    graph = relay_gym.parse(FLAT, dims={"?": 5})
    assert (graph.outputs[0].shape, graph.dims) == ((15,), {"?": 5})


@pytest.mark.parametrize(
    "graph", [relay_gym.parse(FLAT), relay_gym.parse(FLAT, {"?": 5}), named()], ids=str
)
def test_symbols_and_their_sizes_are_printed_and_read_back(graph, tmp_path):
    assert "Tensor[(?, " in relay_gym.to_relay(graph)
    relay_gym.save(graph, tmp_path / "a.relay")
    assert relay_gym.load(tmp_path / "a.relay").content_hash == graph.content_hash


def test_a_file_is_loaded_at_other_sizes(tmp_path):
    relay_gym.save(named(), tmp_path / "a.relay")
    graph = relay_gym.load(tmp_path / "a.relay", dims={"batch": 9})
    assert graph == resized(named(), {"batch": 9})
    assert graph.outputs[0].shape == (9, 7, 5)


def test_equality_sees_symbols_and_not_their_names():
    assert named() == named("n") != static(named())
    assert named().content_hash != named("n").content_hash
    assert static(relay_gym.parse(FLAT)) == relay_gym.parse(FLAT.replace("?,", "2,"))


@pytest.mark.parametrize(
    ("dims", "cause"),
    [({"bach": 4}, "unknown dimension 'bach'"), ({"?": 0}, "at least 1"), (4, "must be a dict")],
)
def test_bad_sizes_are_refused(dims, cause):
    with pytest.raises(UsageError, match=cause):
        relay_gym.parse(FLAT, dims)


def test_a_symbol_has_one_size():
    with pytest.raises(TypeCheckError, match="n is both 2 and 3"):
        relay_gym.GraphBuilder().input("x", (2, 3), symbols=("n", "n"))


def test_a_size_that_the_program_fixes_is_no_longer_unknown():
    text = """def @main(%x: Tensor[(?, ?), int8] /* "a"=2 "b"=2 */, %y: Tensor[(5), int8]) {
      add(%x, %y) }"""
    with pytest.raises(TypeCheckError, match="with a=2, b=2; --dim"):
        relay_gym.parse(text)
    assert [g.dims for g in both_sizes(relay_gym.parse(text, {"b": 5}))] == [{"a": 2}, {"a": 3}]


def test_the_second_size_keeps_a_division_whole():
    graph = relay_gym.parse(FLAT.replace("[-1]", "[-1, 2]").replace("(?), ", "(?, 2), "))
    assert [g.dims["?"] for g in both_sizes(graph)] == [2, 4]


def test_reported_programs_with_unknown_sizes_give_their_outputs():
    cases = map(json.loads, shared("reports/programs.jsonl").read_text().splitlines())
    symbolic = [case for case in cases if "?" in case["source"]]
    assert symbolic
    for case in symbolic:
        inputs = {n: np.reshape(x["values"], x["shape"]) for n, x in case["inputs"].items()}
        outputs = relay_gym.evaluate(relay_gym.parse(case["source"]), inputs)
        for got, wanted in zip(outputs, case["outputs"], strict=True):
            np.testing.assert_allclose(got, np.reshape(wanted["values"], wanted["shape"]))
