import subprocess
import sys

import numpy as np
import pexpect
import pytest

from relay_gym.agents.by_hand import Game
from relay_gym.agents.episodes import make_env
from relay_gym.agents.tasks import get_task
from relay_gym.core.errors import UsageError
from relay_gym.envs.replay import replay
from relay_gym.envs.state import load_states

COMMAND = [
    sys.executable,
    "-m",
    "relay_gym.cli",
    "play",
    "--env",
    "GraphBuild-v0",
    "--set",
    "max_ops=1",
]
CASES = {
    "GraphBuild-v0": {"max_ops": 2},
    "GraphBuild-v1": {},
    "Optimize-v0": {
        "benchmark": "benchmark://kernels-v0/resnet18-shortcut-14",
        "reward": "kernels",
        "threads": 1,
    },
    "Optimize-v2": {"reward": "model", "threads": 1},
    "Layout-v0": {"sample": 4},
    "Layout-v1": {"sample": 16},
}


@pytest.mark.parametrize("name", CASES)
def test_hints_hold_wherever_the_player_strays_and_the_episode_replays(name, tmp_path):
    game, rng = Game(make_env(get_task(name), "train", CASES[name]), 1), np.random.default_rng(0)
    while options := game.env.scene().options:
        before, stray = game.show(), options[rng.integers(len(options))].text
        assert "reward" in game.answer(stray) and game.answer(" UNDO ") == before
        hint = game.answer("hint").partition("would play: ")[2]
        game.answer(hint if rng.random() < 0.6 else stray)
    with pytest.raises(UsageError, match="the episode is over"):
        game.answer("hint")
    game.answer(f"save {tmp_path}/My Game.jsonl")
    [state] = load_states(tmp_path / "My Game.jsonl")
    assert state == game.env.state and replay(state).reproduced


def test_saving_adds_to_episodes_and_spares_other_files(tmp_path):
    game = Game(make_env(get_task("Layout-v0"), "train"), 0, tmp_path / "games.csv")
    for line in "config 1", "save", "save", "config 2", "save":
        game.answer(line)
    assert [state.actions for state in load_states(tmp_path / "games.csv")] == [(1,), (1, 2)]
    (notes := tmp_path / "notes").write_text("# mine\n")
    with pytest.raises(UsageError, match="would be replaced"):
        game.answer(f"save {notes}")
    with pytest.raises(UsageError, match="would be replaced"):
        Game(game.env, 0, notes)


def test_piped_lines_and_their_end(tmp_path):
    lines = b"\xef\xbb\xbfundo\r\nnn.rellu\r\n\xff\r\n\r\nNN.RELU\r\nfloat32"
    done = subprocess.run([*COMMAND, "--save", tmp_path / "s"], input=lines, capture_output=True)
    assert done.returncode == 0 and b"You are adding nn.relu" in done.stdout
    assert b"nothing to undo" in done.stderr and b"The nearest is 'nn.relu'" in done.stderr
    assert len(load_states(tmp_path / "s")[0].actions) == 2


@pytest.mark.parametrize(("key", "status"), [("d", 0), ("c", 130)])
def test_in_a_terminal(key, status, tmp_path):
    words = [*COMMAND[1:], "--save", str(tmp_path / "s")]
    with pexpect.spawn(COMMAND[0], words, encoding="utf-8", timeout=120) as terminal:
        for keys, shown in [("", "Goal: "), ("sigm\t\n", "adding sigmoid"), ("hint\n", "play: ")]:
            terminal.send(keys)
            terminal.expect_exact(shown)
            terminal.expect_exact("\n> ")
        terminal.sendcontrol(key)
        terminal.expect_exact("Saved.")
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == status and "Traceback" not in terminal.before
    assert len(load_states(tmp_path / "s")[0].actions) == 1
