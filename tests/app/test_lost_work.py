"""No command replaces a stranger's file, and Ctrl-C keeps the best so far."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import optimize_graphs as graphs
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import relay_gym
from relay_gym.agents.cost_model import CostModel
from relay_gym.cli import build_app
from relay_gym.envs.state import load_states
from relay_gym.graph.generators import generate
from relay_gym.graph.text.printer import is_printed
from release.pinning import FIXTURES

FAULTY = "def @main(%x: Tensor[(2), float32]) { nn.layer_norm(%x, %x, %x, scale=False) }"
OPTIMIZE = "optimize net.relay --threads 1 --out ."
REDUCE = "reduce faulty.relay --out small --script small.py"
TRAIN = "tpugraphs train --width 4 --layers 0 --out ."
EVAL = "tpugraphs eval model --max-configs 4"
PREDICT = "tpugraphs predict model"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relay_gym.save(graphs.convolutions(), "net.relay")
    (tmp_path / "faulty.relay").write_text(FAULTY)
    shutil.copytree(next(FIXTURES.rglob("cost-model.json")).parent, "model")
    return tmp_path


def run(command):
    result = CliRunner().invoke(build_app(), command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((OPTIMIZE, name) for name in ("plan.txt", "library.so", "actions.jsonl")),
        *((REDUCE, name) for name in ("small", "small.npz", "small.py")),
        *((TRAIN, name) for name in ("weights.npz", "cost-model.json")),
        (EVAL, "model/eval.png"),
        (PREDICT, "submission.csv"),
        ("tpugraphs record --out .", "npz/layout/cpu/local/recording.json"),
    ],
)
def test_a_strangers_file_is_refused(folder, command, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text('{"mine": 1}')
    before = contents(folder)
    with pytest.raises(relay_gym.Error, match=f"{name} would be replaced"):
        run(command)
    assert contents(folder) == before


def test_a_strangers_file_of_the_right_kind_is_refused(folder):
    Figure().savefig("mine.png")
    np.savez("small.npz", mine=[1])
    (folder / "other.relay").write_text(FAULTY)
    before = contents(folder)
    for command in f"{EVAL} --plot mine.png", REDUCE, "reduce faulty.relay --out other.relay":
        with pytest.raises(relay_gym.Error, match="would be replaced"):
            run(command)
    with pytest.raises(relay_gym.Error, match=r"small\.npz would be replaced"):
        relay_gym.save(relay_gym.parse(FAULTY), "small")
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (REDUCE, "small.py"),
        (f"{TRAIN} --steps 1", "weights.npz"),
        (f"{EVAL} --plot a.png", "a.png"),
        (PREDICT, "submission.csv"),
    ],
)
def test_a_command_replaces_its_own_files(folder, command, name):
    run(command)
    first = (folder / name).stat().st_mtime_ns
    run(command)
    assert (folder / name).stat().st_mtime_ns > first


@pytest.mark.parametrize("generator", ["constrained", "random"])
def test_what_the_printer_prints_is_recognised(generator):
    samples = generate(generator, max_ops=2)
    assert all(is_printed(relay_gym.to_relay(next(samples).graph)) for _ in range(100))


@pytest.mark.parametrize("lost", [None, "small"])
def test_reduce_does_not_take_a_saved_model_for_its_own(folder, lost):
    builder = relay_gym.GraphBuilder()
    builder.call("exp", builder.parameter("w", (2,), "float32", np.ones(2, "float32")))
    relay_gym.save(builder.build(), "small")
    if lost:
        (folder / lost).unlink()
    before = contents(folder)
    with pytest.raises(relay_gym.Error, match="would be replaced"):
        run(REDUCE)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("command", "name"), [(REDUCE, "small"), (REDUCE, "small.py"), (PREDICT, "submission.csv")]
)
def test_a_result_is_ours_until_it_is_edited(folder, command, name):
    run(command)
    (folder / name).write_text((folder / name).read_text() + "\n")
    with pytest.raises(relay_gym.Error, match=f"{name} would be replaced"):
        run(command)


def test_what_a_killed_command_was_writing_is_cleared_away(folder):
    ours, other = folder / ".weights.npz.0123abcd.partial", folder / ".mine.0123abcd.partial"
    ours.touch(), other.touch()
    run(f"{TRAIN} --steps 1")
    assert (ours.exists(), other.exists()) == (False, True)


def interrupted(command, stop):
    """Send a signal when the command first reports progress."""
    arguments = [sys.executable, "-m", "relay_gym.cli", *command.split(), "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes) as process:
        try:
            next(line for line in process.stderr if "%" in line)
            process.send_signal(stop)
            out, errors = process.communicate(timeout=240)
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in errors, errors
    return out


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_program(folder):
    record = json.loads(interrupted(f"{OPTIMIZE} --seconds 3600", signal.SIGINT))
    assert record["verdict"] == "ok" and load_states(record["actions"])[0].actions
    first = (folder / "library.so").stat().st_mtime_ns
    interrupted(f"{OPTIMIZE} --seconds 3600 --search random", signal.SIGTERM)
    assert (folder / "library.so").stat().st_mtime_ns > first


@pytest.mark.slow
def test_ctrl_c_keeps_the_cost_model(folder):
    interrupted(f"{TRAIN} --steps 10000000", signal.SIGINT)
    assert 1 <= CostModel.load(folder).settings.steps < 10_000


def test_a_cost_model_with_nan_is_refused():
    with np.load("model/weights.npz") as saved:
        arrays = dict(saved)
    next(array for name, array in arrays.items() if name.endswith("weight")).flat[0] = np.nan
    np.savez("model/weights.npz", **arrays)
    with pytest.raises(relay_gym.Error, match=r"weights\.npz.*NaN"):
        run(PREDICT)
