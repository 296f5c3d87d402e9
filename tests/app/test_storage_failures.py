"""A full disk or a folder that cannot be written gives a message, and damages nothing."""

import resource
import signal

import optimize_graphs as graphs
import pytest

import relay_gym
from support import cli, cli_json


def files_of_at_most(size):
    """For `preexec_fn`: longer writes fail, as on a full disk, and even for root."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


@pytest.fixture
def program(tmp_path):
    relay_gym.save(graphs.dense(), tmp_path / "dense.relay")
    return tmp_path / "dense.relay"


@pytest.fixture
def unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RELAY_GYM_CACHE", str(tmp_path / "file" / "cache"))


@pytest.mark.slow
def test_check_goes_on_without_its_cache(program, unwritable_cache):
    result = cli("check", program)
    assert result.stdout.endswith("ok (100% judged)\n")
    assert "verdicts are not cached" in result.stderr
    assert "RELAY_GYM_CACHE" in result.stderr


@pytest.mark.slow
def test_optimize_blames_its_cache_and_not_tvm(program, unwritable_cache):
    result = cli("optimize", program, "--seconds", 0, status=2)
    assert "error: cannot write" in result.stderr
    assert "kernels-v1" in result.stderr
    assert "RELAY_GYM_CACHE" in result.stderr


@pytest.mark.slow
def test_a_checkpoint_survives_a_write_that_fails(tmp_path):
    run = ("train", "--out", tmp_path, "--reward", "diversity", "--envs", 2, "--episodes", 1)
    cli(*run, "--steps", 1)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.npz")}
    result = cli(*run, "--steps", 300, status=2, preexec_fn=files_of_at_most(50_000))
    assert "cannot write" in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.glob("*.npz*")} == before
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_a_campaign_resumes_after_a_write_that_fails(tmp_path):
    run = ("fuzz", "--out", tmp_path, "--opset", "add,tanh", "--workers", 1, "--graphs", 12)
    result = cli(*run, status=2, preexec_fn=files_of_at_most(60_000))
    assert "cannot" in result.stderr
    [summary] = cli_json(*run)
    assert (summary["graphs"], summary["faults"]) == (12, 0)
