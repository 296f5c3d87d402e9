import contextlib
import json
import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest

import relay_gym
from relay_gym.envs.state import EnvState
from relay_gym.wrappers import SynchronousSqliteLogger
from toy_env import URIS, Digits


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.db"


def query(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def test_forks_form_a_tree_and_outlive_their_parent(path):
    env = SynchronousSqliteLogger(Digits(), path, observations=["text"])
    env.reset(benchmark=URIS[0])
    start = env.state
    env.step(0)
    twin = env.fork()
    env.step(1)
    env.close()
    twin.step(3)
    del env, twin
    pairs = query(
        path,
        "SELECT a.action, b.action, b.step, b.reward, b.observations FROM transitions a"
        " JOIN transitions b ON b.previous = a.id ORDER BY b.action",
    )
    assert pairs == [(0, 1, 2, 1, '{"text": "01"}'), (0, 3, 2, 10, '{"text": "03"}')]
    [(benchmark, state)] = query(path, "SELECT benchmark, state FROM episodes")
    assert (benchmark, EnvState.from_json(state)) == (URIS[0], start)


@pytest.mark.parametrize(
    "limit", [{"max_step_buffer_length": 3}, {"commit_frequency_in_seconds": 0}]
)
def test_rows_are_committed_at_either_limit(path, limit):
    env = SynchronousSqliteLogger(Digits(), path, **limit)
    env.reset()
    env.multistep([1, 2])
    assert query(path, "SELECT action FROM transitions ORDER BY step") == [(1,), (2,)]


def test_threads_and_pickled_copies_lose_and_repeat_nothing(path):
    def episodes(env):
        with env:
            for _ in range(10):
                env.reset()
                env.multistep([0, 1, 2, 3])

    env = SynchronousSqliteLogger(Digits(), path, max_step_buffer_length=20)
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(episodes, [env, env.fork(), *(pickle.loads(pickle.dumps(env)) for _ in "ab")])
        )
    assert query(path, "SELECT count(*), sum(terminated) FROM transitions") == [(160, 40)]


def test_a_program_that_fails_keeps_its_rows(path):
    code = (
        "import sys, gymnasium, relay_gym.wrappers as w\n"
        "env = w.SynchronousSqliteLogger(gymnasium.make('Pendulum-v1'), sys.argv[1])\n"
        "env.reset(); env.step([0.5]); 1 / 0"
    )
    assert subprocess.run([sys.executable, "-c", code, path], capture_output=True).returncode == 1
    assert [json.loads(row[0]) for row in query(path, "SELECT action FROM transitions")] == [[0.5]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("notes " * 100), "not a database"),
        (lambda path: query(path, "PRAGMA application_id = 1"), "not a relay-gym"),
        (lambda path: query(path, "PRAGMA user_version = 2"), "version 2"),
    ],
)
def test_another_file_is_refused_and_left_alone(path, spoil, message):
    SynchronousSqliteLogger(Digits(), path).close()
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(relay_gym.Error, match=message):
        SynchronousSqliteLogger(gymnasium.make("CartPole-v1"), path)
    assert path.read_bytes() == before


UNCLOSED = """
import functools, sys
import gymnasium
from relay_gym import wrappers

def make(path):
    return wrappers.SynchronousSqliteLogger(gymnasium.make("relay_gym/Layout-v0"), path)

if __name__ == "__main__":
    envs = getattr(wrappers, sys.argv[2])(functools.partial(make, sys.argv[1]), 2, subprocess=True)
    envs.reset()
    for action in range(3):
        envs.step([action] * 2)
"""


@pytest.mark.parametrize(
    "maker", [pytest.param("make_vec_env", marks=pytest.mark.slow), "make_vector_env"]
)
def test_workers_commit_when_the_script_ends_without_closing_them(path, maker):
    (script := path.with_name("script.py")).write_text(UNCLOSED)
    subprocess.run([sys.executable, script, path, maker], check=True, timeout=240)
    assert query(path, "SELECT count(*) FROM transitions") == [(6,)]
