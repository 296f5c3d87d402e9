"""What a run's folder pins, refuses and survives."""

import dataclasses
import json
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import relay_gym
from relay_gym.agents.build import GraphNetwork
from relay_gym.agents.evaluation import evaluate_run
from relay_gym.agents.policy import ScoringPolicy
from relay_gym.agents.runs import Settings, claim_run, load_policy
from relay_gym.agents.training import train
from relay_gym.compilers.backends.relax import BACKEND, register_pass
from release.pinning import FIXTURES

BUILD = "relay_gym/GraphBuild-v0"


def tiny(env="GraphBuild-v0", **options):
    return Settings.of(env, 1, n_envs=1, options={"reward": "diversity", "max_ops": 2, **options})


def resume(folder):
    settings = Settings.load(folder)
    return train(dataclasses.replace(settings, steps=129, passes=None), folder).steps


def rewrite(path, **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: v for name, v in fields.items() if v is not ...}))


@pytest.fixture
def register():
    yield lambda name: register_pass(name, lambda module: module)
    BACKEND.user_passes.clear()


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "stored/runs/build", tmp_path / "run")


def test_a_registered_pass_is_an_action_and_widens_nothing_else(register):
    def spaces(**options):
        env = gymnasium.make(BUILD, **options)
        return env.observation_space, env.action_space

    plain, choosing, passes = spaces(), spaces(max_passes=1), BACKEND.passes
    register("Mine")
    assert spaces() == plain and spaces(max_passes=1, passes=passes) == choosing
    assert spaces(max_passes=1)[1].n == choosing[1].n + 1
    assert "passes" not in gymnasium.make(BUILD).settings
    env = gymnasium.make("relay_gym/Optimize-v0", passes="Mine, FoldConstant")
    assert env.action_names[-2:] == ("pass:Mine", "pass:FoldConstant")
    assert env.settings["passes"] == ("Mine", "FoldConstant")
    with pytest.raises(relay_gym.Error, match="Did you mean 'Mine'"):
        gymnasium.make(BUILD, passes=["Mime"])


def test_a_run_keeps_its_id_and_passes_whatever_is_registered_later(tmp_path, register):
    register("First")
    train(tiny("GraphBuild-v0", max_passes=1), tmp_path)
    stored = json.loads((tmp_path / "settings.json").read_text())
    assert (stored["version"], stored["env_id"], stored["passes"][-1]) == (2, BUILD, "First")
    before = evaluate_run(tmp_path, 2)["mean_return"]
    BACKEND.user_passes.clear()
    with pytest.raises(relay_gym.Error, match="unknown relax pass 'First'"):
        load_policy(tmp_path)
    register("Second")
    register("First")
    assert evaluate_run(tmp_path, 2)["mean_return"] == before
    assert resume(tmp_path) == 256


@pytest.mark.parametrize("name", ["build", "optimize", "layout"])
def test_a_released_run_opens_beside_a_registered_pass(name, register):
    folder = FIXTURES / "stored/runs" / name
    before = load_policy(folder)
    register("Later")
    assert load_policy(folder).observation_space == before.observation_space
    assert Settings.load(folder).env_id.endswith("-v0")


def test_a_version_1_run_that_observed_a_registered_pass_opens(tmp_path, register):
    register("First")
    passes = BACKEND.passes
    train(dataclasses.replace(tiny(), passes=passes), tmp_path)
    rewrite(tmp_path / "settings.json", version=1, env="build", env_id=..., passes=...)
    BACKEND.user_passes.clear()
    with pytest.raises(relay_gym.Error, match="register them again"):
        load_policy(tmp_path)
    register("First")
    register("Second")
    assert resume(tmp_path) == 256
    assert json.loads((tmp_path / "settings.json").read_text())["passes"] == list(passes)


@pytest.mark.parametrize(
    "name", ["settings.json", "results.json", "checkpoint.npz", "graphs/1.relay"]
)
def test_a_strangers_file_is_not_replaced(tmp_path, name):
    (tmp_path / "graphs").mkdir()
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(relay_gym.Error, match=f"{name} would be replaced"):
        train(tiny(), tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ['{"mine": 1}']


def test_a_strangers_results_in_a_run_are_not_replaced(run):
    (run / "results.json").write_text('{"mine": 1}')
    with pytest.raises(relay_gym.Error, match=r"results\.json would be replaced"):
        resume(run)


def test_one_command_at_a_time_writes_a_run(run):
    with claim_run(tiny(), run), pytest.raises(relay_gym.Error, match="another command"):
        resume(run)


@pytest.mark.parametrize("name", ["steps", "seed", "n_envs", "options", "env"])
def test_a_null_setting_is_named(run, name):
    rewrite(run / "settings.json", **{name: None})
    with pytest.raises(relay_gym.Error, match=f"damaged: '{name}' cannot be null"):
        Settings.load(run)


def test_a_checkpoint_with_nan_is_refused(run):
    with np.load(run / "checkpoint.npz") as saved:
        arrays = dict(saved)
    next(array for name, array in arrays.items() if name.startswith("weight/")).flat[0] = np.nan
    np.savez(run / "checkpoint.npz", **arrays)
    with pytest.raises(relay_gym.Error, match=r"checkpoint\.npz.*holds NaN"):
        load_policy(run)


def test_a_huge_weight_is_refused():
    with pytest.raises(relay_gym.Error, match="at most 1e"):
        gymnasium.make(BUILD, reward="diversity=1e308")


def learner(env, **keywords):
    keywords["network"] = GraphNetwork
    return MaskablePPO(ScoringPolicy, env, policy_kwargs=keywords, n_steps=64, n_epochs=1)


def test_the_policy_takes_an_optimizer_and_saves_itself(tmp_path):
    env = gymnasium.make(BUILD, max_ops=2)
    model = learner(env, optimizer_class=torch.optim.AdamW, optimizer_kwargs={"weight_decay": 0.5})
    model.learn(64).policy.save(tmp_path / "policy")
    model.save(tmp_path / "model")
    seen = [env.reset(seed=0)[0]]
    for loaded in ScoringPolicy.load(tmp_path / "policy"), model.load(tmp_path / "model").policy:
        assert loaded.optimizer.defaults["weight_decay"] == 0.5
        assert loaded.logits(seen).any()
        np.testing.assert_array_equal(loaded.logits(seen), model.policy.logits(seen))


def test_the_policy_learns_on_normalised_rewards_and_refuses_scaled_indices():
    envs = DummyVecEnv([lambda: gymnasium.make(BUILD, max_ops=2)])
    assert learner(VecNormalize(envs, norm_obs=False)).learn(64).num_timesteps == 64
    with pytest.raises(relay_gym.Error, match="norm_obs=False"):
        learner(VecNormalize(envs)).learn(64)
