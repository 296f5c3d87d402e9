import json
import shutil
from xml.etree import ElementTree

import pytest

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from relay_gym.core.errors import FormatError, UsageError
from relay_gym.fuzz import junit
from relay_gym.fuzz.causes import Evidence, Known, causes_of, common_cause
from relay_gym.fuzz.suite import KNOWN_FAULTS, fault_beside, programs_in
from relay_gym.graph.ir import FLOATS
from relay_gym.graph.text import load, parse


def met(text, *passes):
    graph = parse(text)
    report = check(graph, Pipeline(passes=passes))
    assert report.verdict.is_fault
    return Evidence.of(graph, "relax", report)


def shipped(name):
    fault = fault_beside(path := KNOWN_FAULTS / f"{name}.relay")
    return Evidence("relax", fault.signature, fault.blamed, fault.place, load(path))


def product_of_sum(x, a, b):
    types = ", ".join(f"%{n}: Tensor[{s}, float32]" for n, s in zip("xab", (x, a, b), strict=True))
    return met(f"def @main({types}) {{ matmul(%x, add(%a, %b)) }}", "ExpandMatmulOfSum")


def test_an_error_and_a_wrong_value_of_one_pattern_are_one_cause():
    error = product_of_sum("(2, 3)", "(3, 2)", "(1, 2)")
    wrong = product_of_sum("(2, 2)", "(2, 2)", "(2)")
    other = shipped("combine-matmul-cycle")
    assert error.signature != wrong.signature
    assert [cause.groups for cause in causes_of([error, other, wrong], Known([]))] == [(1, 3), (2,)]


def test_a_line_merges_messages_within_a_pass_and_elsewhere_only_for_one_operator():
    fault = shipped("fuse-transpose-tuple")
    reworded = fault._replace(signature="other words", graph=shipped("in-place-view").graph)
    assert fault.place in common_cause(fault, reworded)
    assert not common_cause(fault, reworded._replace(place="elsewhere.py:1"))
    assert not common_cause(fault, reworded._replace(blamed="pass:FuseOps"))
    assert not common_cause(fault, reworded._replace(backend="relay"))
    assert not common_cause(fault._replace(blamed="compile"), reworded._replace(blamed="compile"))


def test_the_known_faults_of_one_pass_stay_apart():
    names = [path.stem for path in KNOWN_FAULTS.glob("*.relay") if not fault_beside(path).cause]
    faults = {fault.signature: fault for fault in map(shipped, names)}
    assert len(causes_of(list(faults.values()), Known([]))) == len(faults) > 10


def test_known_faults_are_named_merged_and_come_last():
    new = shipped("in-place-view")._replace(signature="crash in run", blamed="run")
    faults = [
        shipped("layer-norm-flags"),
        shipped("resize-to-one"),
        shipped("group-norm-flags"),
        new,
    ]
    causes = causes_of(faults, Known(["known-faults"]))
    expected = [((4,), ""), ((1, 3), "norm-flags"), ((2,), "resize-to-one")]
    assert [(cause.groups, cause.known) for cause in causes] == expected


def test_a_folder_without_records_and_a_damaged_record_are_named(tmp_path):
    shutil.copy(KNOWN_FAULTS / "resize-to-one.relay", tmp_path / "a.relay")
    (tmp_path / "a.py").write_text("its script")
    (tmp_path / "a.json").write_text('{"my": "notes"}')
    assert programs_in([tmp_path], run_python=True) == [tmp_path / "a.relay"]
    with pytest.raises(UsageError, match="no record of a fault"):
        Known([tmp_path])
    record = json.loads((KNOWN_FAULTS / "resize-to-one.json").read_text())
    for pipeline in [{"passes": ["Nothing"]}, {"speed": 1}, 3]:
        (tmp_path / "a.json").write_text(json.dumps(record | {"pipeline": pipeline}))
        with pytest.raises(FormatError, match=r"a\.json cannot be used"):
            Known([tmp_path])


RECORD = (KNOWN_FAULTS / "in-place-view.json").read_text()


@pytest.mark.parametrize("names", [("a.relay", "a.json"), ("program.relay", "fault.json")])
def test_a_record_that_is_empty_or_cut_short_anywhere_is_an_error(names, tmp_path):
    program, record = (tmp_path / name for name in names)
    for text in ["{}", "null", "\0" * 99, *(RECORD[:size] for size in range(len(RECORD) - 1))]:
        record.write_text(text)
        with pytest.raises(FormatError, match=record.name):
            fault_beside(program)


@pytest.mark.parametrize("name", ["a.JSON", "a.Json", "A.JSON"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_is_read_however_it_was_saved(name, encoding, tmp_path):
    (tmp_path / name).write_text(RECORD, encoding, newline="\r\n")
    assert fault_beside(tmp_path / "a.relay").pipeline.passes == ("DataflowUseInplaceCalls",)


@pytest.mark.parametrize("ending", ["SIGSEGV [tvm::relax::Split]", "SIGABRT", "SIGBUS"])
def test_corrupt_memory_is_one_fault_whichever_signal_was_stored(ending, tmp_path):
    name = "convert-layout-blocked-split"
    shutil.copy(KNOWN_FAULTS / f"{name}.relay", tmp_path)
    record = (KNOWN_FAULTS / f"{name}.json").read_text()
    (tmp_path / f"{name}.json").write_text(record.replace("SIGSEGV, SIGBUS or SIGABRT", ending))
    fault = shipped(name)._replace(graph=shipped("in-place-view").graph)
    assert Known([tmp_path]).name_of(fault) == name
    assert not Known([tmp_path]).name_of(shipped("convert-layout-stack-scalars"))


def test_an_operator_that_is_known_to_be_wrong_in_float16_may_break_in_float32():
    known, text = Known([KNOWN_FAULTS]), "def @main(%x: Tensor[(2), {}]) {{ nn.softmax(%x) }}"
    fault = Evidence("relax", "wrong-result in nn.softmax: values", "nn.softmax", "", None)
    names = [known.name_of(fault._replace(graph=parse(text.format(t)))) for t in FLOATS]
    assert names == ["sum-float16", "", ""]


def test_junit_keeps_text_as_text_and_replaces_only_its_own_file(tmp_path):
    path = tmp_path / "out.xml"
    junit.write_junit(path, "suite", [junit.Test('<a "b">\udc80', "failure", "]]>&", "\x1b[0m\0")])
    junit.claim_junit(path)
    case = ElementTree.parse(path).find("testsuite/testcase")
    assert (case.get("name"), case[0].get("message")) == ('<a "b">\ufffd', "]]>&")
    path.write_text("<testsuites/>")
    with pytest.raises(UsageError, match="would be replaced"):
        junit.claim_junit(path)
