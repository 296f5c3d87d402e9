import json
import resource
import sys

import minari
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from relay_gym.agents import load_agent
from relay_gym.agents.collecting import collect
from relay_gym.agents.scoring import score
from relay_gym.cli import build_app
from relay_gym.core.errors import UsageError
from support import cli

CASES = {
    "GraphBuild-v0": {"max_ops": 3},
    "GraphBuild-v1": {"level": "easy"},
    "Optimize-v0": {
        "benchmark": "benchmark://kernels-v0/resnet18-shortcut-14",
        "reward": "kernels",
        "threads": 1,
    },
    "Layout-v0": {"sample": 4, "max_nodes": 16, "max_configurable": 4},
    "Layout-v1": {"sample": 16, "max_nodes": 16, "max_configurable": 4},
}


@pytest.mark.parametrize("name", CASES)
def test_minari_opens_episodes_that_play_again(name, tmp_path, monkeypatch):
    agent = "heuristic" if name == "Optimize-v0" else "random"
    result = collect(name, agent, 2, tmp_path / "some-v0", options=CASES[name])
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert list(minari.list_local_datasets()) == ["some-v0"]
    dataset = minari.load_dataset("some-v0")
    assert (dataset.total_episodes, dataset.total_steps) == result[:2]
    env = dataset.recover_environment()
    for episode, about in zip(dataset, dataset.storage.get_episode_metadata([0, 1]), strict=True):
        seen, _ = env.reset(seed=about["seed"], options=about.get("options"))
        for at, action in enumerate(episode.actions):
            assert all(np.array_equal(seen[key], episode.observations[key][at]) for key in seen)
            assert np.array_equal(env.action_masks(), episode.infos["action_mask"][at])
            seen, reward, over, *_ = env.step(action)
            assert (reward, over) == (episode.rewards[at], episode.terminations[at])
        assert over and len(episode.infos["action_mask"]) == len(episode) + 1


@pytest.mark.slow
def test_a_clone_of_the_data_plays_like_its_teacher(tmp_path):
    options = {"level": "easy"}
    collect("GraphBuild-v1", "heuristic", 60, tmp_path, options=options)
    episodes = list(minari.MinariDataset(tmp_path / "data"))
    seen = torch.cat([torch.tensor(each.observations["unmet"][:-1, 0]) for each in episodes])
    masks = torch.cat([torch.tensor(each.infos["action_mask"][:-1]) for each in episodes])
    actions = torch.cat([torch.tensor(each.actions) for each in episodes])
    weights = torch.zeros(seen.shape[1], masks.shape[1], requires_grad=True)
    for _ in range(100):
        logits = (seen @ weights).masked_fill(~masks, -1e9)
        [gradient] = torch.autograd.grad(
            torch.nn.functional.cross_entropy(logits, actions), weights
        )
        weights.data -= 10 * gradient

    def clone(observation, mask):
        return np.where(mask, observation["unmet"][0] @ weights.data.numpy(), -np.inf).argmax()

    agents = {"clone": clone, "random": "random"}
    cloned, random = score("GraphBuild-v1", agents, 30, options=options)
    assert cloned.success_rate > random.success_rate + 0.3


def test_the_command_replaces_only_its_own_whole_data_set(tmp_path):
    def run(agent, episodes):
        words = f"collect --env GraphBuild-v0 --set max_ops=2 --json --agent {agent}"
        words += f" --episodes {episodes}"
        return CliRunner().invoke(build_app(), [*words.split(), "--out", str(tmp_path / "a b")])

    assert run("random", 1).exit_code == 0
    assert json.loads(run("heuristic", 3).stdout)["episodes"] == 3
    with pytest.raises(UsageError, match="ZeroDivisionError"):
        collect("GraphBuild-v0", lambda *_: 1 / 0, 1, tmp_path / "a b")
    assert [path.name for path in (tmp_path / "a b").iterdir()] == ["data"]
    (tmp_path / "a b/data/notes.txt").write_text("mine")
    assert "notes.txt would be replaced" in str(run("random", 1).exception)
    assert minari.MinariDataset(tmp_path / "a b/data").spec.total_episodes == 3


@pytest.mark.parametrize("module", ["minari", "h5py"])
def test_a_missing_extra_is_named(module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=r"relay-gym\[minari\]"):
        collect("GraphBuild-v0", "random", 1, tmp_path)


def stop_at(share):
    def listener(done, status):
        if done >= share:
            raise KeyboardInterrupt

    return listener


def actions(folder):
    return [episode.actions.tolist() for episode in minari.MinariDataset(folder)]


def test_an_interrupted_collection_keeps_its_episodes_and_goes_on(tmp_path):
    job = {"env": "Layout-v0", "agent": "random", "episodes": 4, "options": CASES["Layout-v0"]}
    whole = collect(**job, out=tmp_path / "whole")
    expected = actions(tmp_path / "whole/data")
    for name, folder in ("new", "data"), ("whole", "unfinished"):
        with pytest.raises(KeyboardInterrupt):
            collect(**job, out=tmp_path / name, listener=stop_at(0.5))
        assert actions(tmp_path / name / folder) == expected[:2]
        assert actions(tmp_path / "whole/data") == expected
        heard = []
        assert (
            collect(**job, out=tmp_path / name, listener=lambda *a, h=heard: h.append(a)) == whole
        )
        assert len(heard) == 2 and actions(tmp_path / name / "data") == expected
        assert [path.name for path in (tmp_path / name).iterdir()] == ["data"]


@pytest.mark.slow
def test_a_full_disk_is_an_error_and_loses_nothing(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))

    command = ["collect", "--env=Layout-v0", "--agent=random", "--set=sample=4", "--out", tmp_path]
    assert "cannot write" in cli(*command, preexec_fn=limit, status=2).stderr
    assert 0 < len(actions(tmp_path / "data")) < 100


@pytest.mark.parametrize("name", ["data", "chats.jsonl"])
def test_an_agent_is_made_in_the_first_episode_as_it_is_for_score(name, tmp_path):
    sizes = []

    def teacher(env):
        sizes.append(len(env.unwrapped.graph.nodes))
        return load_agent("heuristic", env)

    assert collect("GraphBuild", teacher, 1, tmp_path / name, options={"level": "easy"}).episodes
    assert sizes[0] > 0
