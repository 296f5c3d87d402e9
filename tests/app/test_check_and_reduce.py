import json

import pytest

from relay_gym.fuzz.suite import KNOWN_FAULTS, fault_beside
from relay_gym.graph.text import load
from support import cli, cli_json, shared

PROGRAMS = {
    "ok": "def @main(%x: Tensor[(2), float32]) { exp(%x) }",
    "invalid": "def @main(%x: Tensor[(2), float32], %y: Tensor[(3), float32]) { add(%x, %y) }",
    "unsupported": "def @main(%x: Tensor[(0), float32]) { exp(%x) }",
    "wrong-result": "def @main(%x: Tensor[(2), float32]) {nn.layer_norm(%x, %x, %x, scale=False)}",
}


def test_check_gives_a_line_for_each_file(tmp_path):
    for verdict, text in PROGRAMS.items():
        (tmp_path / f"{verdict}.relay").write_text(text)
    records = cli_json("check", tmp_path, status=1)
    assert [(r["file"], r["verdict"], bool(r["message"])) for r in records] == [
        (str(tmp_path / f"{verdict}.relay"), verdict, verdict != "ok")
        for verdict in sorted(PROGRAMS)
    ]


def test_a_folder_is_read_in_any_letter_case_and_without_hidden_files(tmp_path):
    (tmp_path / "folder.relay").mkdir()
    (tmp_path / "._a.relay").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    for name in ("a.relay", "B.RELAY"):
        (tmp_path / name).write_text(PROGRAMS["ok"])
    assert [r["file"] for r in cli_json("check", ".", cwd=tmp_path)] == ["B.RELAY", "a.relay"]


@pytest.mark.slow
def test_reduce_can_do_without_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.relay").write_text(PROGRAMS["wrong-result"])
    [record] = cli_json("reduce", "a.relay", "--out", "b.relay", "--no-cache", cwd=tmp_path)
    assert record["verdict"] == "wrong-result"
    assert not list(tmp_path.glob("cache/verdicts*"))


def test_an_unreadable_file_does_not_stop_the_others(tmp_path):
    (tmp_path / "a.relay").write_text(PROGRAMS["ok"])
    (tmp_path / "b.relay").write_text("Dear reader,")
    result = cli("check", "missing.relay", "b.relay", "a.relay", "--json", cwd=tmp_path, status=2)
    assert json.loads(result.stdout)["verdict"] == "ok"
    assert [name in result.stderr for name in ("missing.relay", "b.relay")] == [True, True]


def test_a_mistyped_pass_gets_a_suggestion():
    result = cli("check", "a.relay", "--passes", "FuseOp", status=2)
    assert "Did you mean 'FuseOps'" in result.stderr


@pytest.mark.slow
def test_reduce_writes_the_program_and_its_script(tmp_path):
    given = tmp_path / "given.relay"
    text = shared("relay/faults/parallel-matmul-bias.relay").read_text()
    given.write_text(text.replace("(%2, %3)", "(exp(%2), sin(%3))"))
    assert "different files" in cli("reduce", given, "--out", given, status=2).stderr
    out, script = tmp_path / "small.relay", tmp_path / "small.py"
    passes = "Normalize,CombineParallelMatmul"
    [record] = cli_json("reduce", given, "--passes", passes, "--out", out, "--script", script)
    assert (record["ops_before"], record["ops_after"]) == (6, len(load(out).nodes))
    assert (record["ops_after"], record["passes"]) == (4, "CombineParallelMatmul")
    assert "relax.transform.CombineParallelMatmul()" in script.read_text()


def test_reduce_starts_from_the_passes_that_were_stored_with_a_program(tmp_path):
    program = KNOWN_FAULTS / "combine-matmul-vector.relay"
    command = "reduce", program, "--out", tmp_path / "small.relay", "--minutes", 0
    [record] = cli_json(*command)
    assert (record["passes"],) == fault_beside(program).pipeline.passes
    cli(*command, "--passes", "", status=2)


@pytest.mark.parametrize("command", ["reduce", "rewrite"])
@pytest.mark.parametrize("out", ["small.ONNX", "small.py"])
def test_relay_text_is_not_written_under_another_formats_name(command, out, tmp_path):
    (tmp_path / "a.relay").write_text(PROGRAMS["wrong-result"])
    assert "Relay text" in cli(command, "a.relay", "--out", out, cwd=tmp_path, status=2).stderr
    assert not (tmp_path / out).exists()
