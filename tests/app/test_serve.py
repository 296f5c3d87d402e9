"""`relay-gym serve`, with OpenEnv's own client."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest

from relay_gym import to_relay
from support import cli

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def serving(*flags):
    """Yields what makes a client, and the URL."""
    from openenv.core import GenericEnvClient

    command = [sys.executable, "-m", "relay_gym.cli", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            yield lambda: GenericEnvClient(url).sync(), url
        finally:
            server.terminate()
        assert "Traceback" not in server.stderr.read()


def solution(seed):
    env = gymnasium.make("relay_gym/GraphBuild-v1", level="easy")
    env.reset(seed=seed)
    env.multistep([action for *_, action in env.demonstration()])
    return to_relay(env.graph)


def test_sixteen_clients_play_at_once_and_one_that_vanishes_frees_its_place():
    from websockets.sync.client import connect

    solutions, together = [*map(solution, range(16))], threading.Barrier(16, timeout=120)

    def play(seed):
        with client() as env:
            assert "must rewrite" in env.reset(seed=seed).observation["text"]
            together.wait()
            steps = [env.step({"text": text}) for text in ("No idea.", solutions[seed])]
            return [(each.reward, each.done) for each in steps]

    flags = "--env", "GraphBuild", "--set", "level=easy", "--turns", "3", "--clients", "16"
    with serving(*flags) as (client, url), ThreadPoolExecutor(16) as threads:
        with connect(f"ws{url[4:]}/ws", proxy=None) as vanishing:
            vanishing.send(json.dumps({"type": "reset", "data": {}}))
            vanishing.recv()
            vanishing.send(json.dumps({"type": "step", "data": {"text": solutions[0]}}))
            vanishing.socket.shutdown(socket.SHUT_RDWR)
        with client() as env:
            with pytest.raises(RuntimeError, match="reset first"):
                env.step({"text": ""})
            with pytest.raises(RuntimeError, match="a seed is a whole number"):
                env.reset(seed="../file")
            env.reset(seed=1)
            assert env.step({"text": solutions[1]}).done
        time.sleep(1)
        assert [*threads.map(play, range(16))] == [[(0, False), (1, True)]] * 16


def test_any_task_is_served_step_by_step():
    with serving("--env", "Layout", "--set", "budget=2") as (client, _), client() as env:
        assert "config 3" in env.reset(seed=0).observation["text"]
        first, last = (env.step({"text": f"config {row}"}) for row in (3, 4))
    assert "Picked config 3, which took" in first.observation["text"]
    assert (first.done, last.done) == (False, True) and last.reward <= 1


def test_bad_settings_and_a_taken_port_are_refused():
    assert (
        "level"
        in cli("serve", "--env", "GraphBuild", "--set", "level=x", "--port", 0, status=2).stderr
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        error = cli("serve", "--env", "Layout", "--port", taken.getsockname()[1], status=2).stderr
    assert "already in use" in error
