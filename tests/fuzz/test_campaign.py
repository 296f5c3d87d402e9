import json
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing

import numpy as np
import pytest

from relay_gym.compilers.backends import Pipeline
from relay_gym.compilers.oracle import check
from relay_gym.compilers.runtime.tasks import Limits
from relay_gym.core.errors import FormatError, StorageError, UsageError
from relay_gym.fuzz import page, run_campaign
from relay_gym.fuzz.explorer import Explorer
from relay_gym.fuzz.store import Store
from relay_gym.fuzz.suite import KNOWN_FAULTS
from relay_gym.graph.text import load
from support import cli_json, other_build

OPSET = "nn.batch_norm,add,concatenate"
"""TVM's float16 batch norm gives float32, and what uses the result fails in several ways."""


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign")
    return folder, run_campaign(folder, graphs=4, opset=OPSET)


def test_faults_are_grouped_by_their_cause(campaign):
    _, summary = campaign
    assert summary.graphs == 4
    signatures = [group.case.report.signature for group in summary.groups]
    assert "wrong-result in nn.batch_norm: type" in signatures
    assert not any("datatype" in signature or "dtype" in signature for signature in signatures)
    assert any("compile-error" in name for group in summary.groups for name in group.symptoms)
    faulty = sum(summary.verdicts[name] for name in ("wrong-result", "compile-error", "run-error"))
    assert sum(len(group.times) for group in summary.groups) == faulty


def test_a_group_holds_all_that_a_report_needs(campaign):
    folder = campaign[0] / "groups" / "01"
    fault = json.loads((folder / "fault.json").read_text())
    graph = load(folder / "program.relay")
    report = check(graph, Pipeline(**fault["pipeline"]), seed=fault["seed"])
    assert report.signature == fault["signature"]
    assert "apache-tvm" in fault["versions"]["tvm"]
    with np.load(folder / "inputs.npz") as inputs:
        assert {name: inputs[name].shape for name in inputs} == {
            value.name: value.shape for value in graph.inputs
        }
    assert "@I.ir_module" in (folder / "reproduce.py").read_text()


def test_the_page_shows_each_group_and_keeps_text_as_text(campaign, tmp_path):
    folder, summary = campaign
    shutil.copytree(folder / "groups", tmp_path / "groups")
    settings = {**summary.settings, "source": "<script>alert(1)</script>"}
    page.write_page(tmp_path, summary._replace(settings=settings))
    html = (tmp_path / "index.html").read_text()
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
    assert html.count('src="data:image/png') == len(summary.groups) + 1


def test_other_settings_a_second_campaign_and_other_files_are_refused(campaign, tmp_path):
    folder, summary = campaign
    with pytest.raises(UsageError, match="has the seed 0, not 1"):
        run_campaign(folder, opset=OPSET, seed=1)
    with closing(Store(folder, summary.settings)), pytest.raises(UsageError, match="is running"):
        run_campaign(folder, opset=OPSET)
    assert run_campaign(folder, minutes=0, opset=OPSET).verdicts == summary.verdicts
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(UsageError, match="holds other files"):
        run_campaign(tmp_path)
    (tmp_path / "campaign.sqlite").write_text("not a database" * 100)
    with pytest.raises(FormatError, match="not a whole campaign"):
        run_campaign(tmp_path)
    (tmp_path / "campaign.sqlite").write_text("")
    with pytest.raises(FormatError, match=r"campaign\.sqlite is empty"):
        run_campaign(tmp_path, minutes=0)
    assert (tmp_path / "campaign.sqlite").read_text() == ""
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.parametrize("size", [0, 100, 1024, 4096, 20_000, 50_000])
def test_a_first_start_on_a_full_disk_leaves_a_folder_that_is_accepted(size, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(StorageError), ExitStack() as undo:
        undo.callback(resource.setrlimit, resource.RLIMIT_FSIZE, before)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        Store(tmp_path, {"notes": "x" * 100_000})
    with closing(Store(tmp_path, {"seed": "1"})) as store:
        assert store.summary().settings == {"seed": "1"}


BROKEN_TANH = "from tvm.relax import op; op.tanh = op.sin"


@pytest.mark.slow
def test_a_campaign_speaks_of_the_build_that_it_runs_on(tmp_path):
    """The two builds have one version."""
    broken = other_build(tmp_path / "broken")
    next(tmp_path.glob("broken/lib/*/*/sitecustomize.py")).write_text(BROKEN_TANH)
    out = tmp_path / "campaign"
    command = ["fuzz", "--out", out, "--opset=tanh", "--graphs=2", "--workers=1", "--fail-on-new"]
    runs = [
        cli_json(*command),
        cli_json(*command, "--python", broken, status=1),
        cli_json(*command),
        cli_json(*command),
    ]
    found = [(run["graphs"], run["faults"], run["fixed"]) for [run] in runs]
    assert found == [(2, 0, []), (4, 1, []), (6, 0, [1]), (6, 0, [1])]
    assert "Group 1 is fixed" in (out / "index.html").read_text()
    cli_json(*command, "--python", broken, "--minutes=0", status=1)


def recorded(folder):
    with closing(sqlite3.connect(folder / "campaign.sqlite")) as db:
        return set(db.execute("SELECT * FROM trials"))


@pytest.mark.slow
def test_a_campaign_resumes_after_a_kill_and_an_interrupt(tmp_path):
    """Each sitting is stopped as soon as its record has grown."""
    arguments = ["fuzz", "--out", tmp_path, "--opset", "exp,add", "--workers", 2]
    log, rows = tmp_path / "campaign.sqlite-wal", set()

    def size():
        return log.stat().st_size if log.exists() else 0

    for stop, status in [(signal.SIGKILL, -9), (signal.SIGINT, 130)]:
        command = [sys.executable, "-m", "relay_gym.cli", *map(str, arguments)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert "graphs" in process.stderr.readline()
            before = size()
            while size() < before + 8192 and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(stop)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
        assert rows < recorded(tmp_path)
        rows = recorded(tmp_path)
    total = max(number for number, *_ in rows) + 3
    [result] = cli_json(*arguments, "--graphs", total)
    assert (result["graphs"], result["faults"]) == (total, 0)
    assert rows < recorded(tmp_path)
    assert sorted(number for number, *_ in recorded(tmp_path)) == list(range(total))
    assert "No fault was found" in (tmp_path / "index.html").read_text()


@pytest.mark.slow
def test_a_fault_found_before_an_interrupt_is_reduced_afterwards(tmp_path):
    def interrupt(progress):
        if progress.verdicts["compile-error"]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_campaign(tmp_path, graphs=60, opset=OPSET, on_progress=interrupt)
    summary = run_campaign(tmp_path, minutes=0, opset=OPSET)
    assert any("compile-error" in name for group in summary.groups for name in group.symptoms)


@pytest.mark.slow
def test_the_explorer_avoids_what_always_fails_and_nothing_else():
    explorer, late = Explorer("constrained", "nn.softmax,exp", ["relax"], 0, Limits()), Counter()
    for index in range(150):
        trial = explorer.draw(index)
        kinds = {(node.op, node.inputs[0].dtype) for node in trial.graph.nodes}
        explorer.learn(trial, ["exp"] if ("exp", "float16") in kinds else None)
        late.update(kinds if index >= 50 else ())
    assert late["exp", "float16"] < late["nn.softmax", "float16"] / 2
    assert late["exp", "float32"] > late["nn.softmax", "float32"] / 2


def test_a_pass_with_a_new_error_is_tried_alone_and_then_mostly_left_out():
    graph = load(KNOWN_FAULTS / "fuse-transpose-default-axes.relay")
    explorer = Explorer(lambda seed: (graph, None), "all", ["relax"], 0, Limits())
    first, *later = (explorer.draw(index).pipeline.passes for index in range(30))
    assert first == ("FuseTransposeMatmul",)
    assert sum("FuseTransposeMatmul" in passes for passes in later) <= 4
    assert all(later)


@pytest.mark.parametrize("generator", ["random", "graphfuzz"])
def test_the_other_generators_drive_a_campaign(generator, tmp_path):
    summary = run_campaign(tmp_path, graphs=3, generator=generator, opset="add,tanh,sum")
    assert summary.verdicts["ok"] == 3


def test_a_campaign_on_all_v1_starts_from_integers_too():
    explorer = Explorer("constrained", "all-v1", ["relax"], 0, Limits())
    graphs = [explorer.draw(index).graph for index in range(25)]
    assert {"int8", "uint8", "int64", "bool"} & {v.dtype for g in graphs for v in g.inputs}
