import json
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

import relay_gym
from relay_gym.agents.build import PolicySampler
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.runs import Settings, load_checkpoint, load_policy
from relay_gym.agents.training import train
from relay_gym.wrappers import make_vec_env
from support import cli, cli_json

CHEAP = {"reward": "diversity", "max_ops": 6}
FLAGS = ["--set=reward=diversity", "--set=max_ops=6", '--set=bounds={"dtypes": ["float32"]}']


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(
        Settings.of("GraphBuild-v0", steps=512, options=CHEAP, n_envs=4), folder, tensorboard=True
    )
    return folder


@pytest.mark.slow
def test_the_agent_learns(tmp_path):
    train(Settings.of("GraphBuild-v0", steps=6000, options=CHEAP, n_envs=4), tmp_path)
    results = evaluate_run(tmp_path, 40)
    assert results["scores"][-1]["difference_low"] > 0
    assert results["distinct_share"] > 0.9


def test_the_run_is_written(run):
    results = evaluate_run(run, 10, write=True)
    assert sum(results["sample_verdicts"].values()) == 8
    assert len(relay_gym.load(run / "graphs/0.relay").nodes) > 0
    for name in ("learning-curve.png", "graphs/0.png"):
        assert (run / name).read_bytes().startswith(b"\x89PNG")
    assert list(run.glob("tensorboard/events*"))
    [again] = cli_json("eval", run, "--episodes", 10)
    [scored] = cli_json("score", "--env", "GraphBuild-v0", "--agent", run, "--episodes", 10, *FLAGS)
    assert again["mean_return"] == scored["mean_return"] == results["mean_return"]


def test_a_sampler_is_a_function_of_its_seed(run):
    sampler = PolicySampler(run)
    assert sampler.sample(1) == sampler.sample(1) != sampler.sample(2)


def test_networks_run_on_one_thread_and_leave_the_setting_alone(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before, seen = torch.get_num_threads(), set()
    torch.set_num_threads(2)
    try:
        with torch.nn.modules.module.register_module_forward_hook(
            lambda *_: seen.add(torch.get_num_threads())
        ):
            train(
                Settings.of("GraphBuild-v0", steps=128, n_envs=1, options={"reward": "diversity"}),
                tmp_path,
            )
            PolicySampler(tmp_path).sample(0)
        assert seen == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_another_run_is_not_overwritten(run):
    with pytest.raises(relay_gym.Error, match="seed was 0 and is now 1"):
        train(Settings.of("GraphBuild-v0", seed=1, options=CHEAP, n_envs=4), run)


@pytest.mark.parametrize("name", ["settings.json", "checkpoint.npz"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"{}"]
)
def test_a_damaged_run_is_named(run, tmp_path, name, damage):
    for each in ("settings.json", "checkpoint.npz"):
        data = (run / each).read_bytes()
        (tmp_path / each).write_bytes(damage(data) if each == name else data)
    with pytest.raises(relay_gym.Error, match=name):
        load_policy(tmp_path)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_run_resumes(tmp_path):
    """It starts with SIGINT ignored, as a shell's background job does."""
    options = ["--reward", "validity", "--max-ops", "2", "--envs", "2", "--steps", "10000000"]
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, "-m", "relay_gym.cli"]
    command += ["train", "--env", "GraphBuild-v0", "--out", tmp_path, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "episodes" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert (process.returncode, "Traceback" in rest, "goes on" in rest) == (130, False, True)
    stopped = load_checkpoint(tmp_path, load_policy(tmp_path))
    assert stopped.steps > 0
    [results] = cli_json("train", "--out", tmp_path, "--steps", stopped.steps + 1, "--episodes", 2)
    resumed = load_checkpoint(tmp_path, load_policy(tmp_path))
    assert results["steps"] == resumed.steps == stopped.steps + 256
    assert resumed.curve[: len(stopped.curve)] == stopped.curve
    assert json.loads((tmp_path / "settings.json").read_text())["options"]["max_ops"] == 2


def test_bad_usage_leaves_nothing_behind(tmp_path):
    error = cli("train", "--out", tmp_path / "run", "--reward", "speed", status=2).stderr
    assert "validity" in error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
def test_a_users_own_script_works(algorithm):
    env = gymnasium.make("relay_gym/GraphBuild-v0")
    model = algorithm("MultiInputPolicy", env, n_steps=128, n_epochs=1, seed=0).learn(128)
    assert np.isfinite(model.rollout_buffer.returns).all()


@pytest.mark.slow
def test_workers_start_inside_subprocess_environments():
    options = {
        "reward": "passes",
        "max_ops": 1,
        "opset": "nn.softmax",
        "bounds": {"rank": 1, "dim": 1},
    }
    envs = make_vec_env("relay_gym/GraphBuild-v0", 1, subprocess=True, env_kwargs=options)
    try:
        envs.reset()
        done = [False]
        while not done[0]:
            _, _, done, infos = envs.step(np.argmax(envs.env_method("action_masks"), axis=1))
        assert infos[0]["passes"] == ["FastMathTransform"]
    finally:
        envs.close()
