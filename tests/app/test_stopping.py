"""Every command obeys SIGTERM and a second Ctrl-C within five seconds, whatever it is doing."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import cli, is_running, wait_until

PLUGIN = """
import time
from concurrent.futures import ThreadPoolExecutor
from relay_gym.commands._stopping import gentle_stop

def forever():
    print("ready", flush=True)
    time.sleep(600)

def in_python():
    forever()

def in_c():
    import ctypes
    print("ready", flush=True)
    libc = ctypes.PyDLL(None)  # It holds the interpreter's lock, and no signal ends this wait.
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)

def in_a_thread():
    ThreadPoolExecutor(1).submit(forever).result()

def deaf_to_a_gentle_stop():
    with gentle_stop():
        forever()

def finishing_slowly():
    with gentle_stop() as stop:
        print("ready", flush=True)
        while not stop():
            time.sleep(0.05)
        time.sleep(5)
        print("saved")
        raise SystemExit(130)
"""
SLACK = 3
"""Seconds for a machine that runs other tests too."""
TERM, ONCE, TWICE = [signal.SIGTERM], [signal.SIGINT], [signal.SIGINT] * 2
CASES = [
    ("in_python", ONCE, 130, ""),
    ("in_c", TERM, -signal.SIGKILL, ""),
    ("in_c", TWICE, -signal.SIGKILL, ""),
    ("in_a_thread", ONCE, 130, ""),
    ("deaf_to_a_gentle_stop", TERM, 130, ""),
    ("deaf_to_a_gentle_stop", TWICE, 130, ""),
    ("finishing_slowly", ONCE, 130, "saved\n"),
]


def stopped(folder, work, signals):
    """The exit status and the output of a command that is stopped in the middle of `work`."""
    (plugin := folder / f"{work}{len(signals)}{signals[0]}.py").write_text(f"{PLUGIN}\n{work}()")
    with subprocess.Popen(
        [sys.executable, "-m", "relay_gym.cli", "benchmarks"],
        env=os.environ | {"RELAY_GYM_PLUGINS": str(plugin)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            children = psutil.Process(process.pid).children()
            for number in signals:
                time.sleep(0.5)
                process.send_signal(number)
            out, errors = process.communicate(timeout=60 if signals == ONCE else 5 + SLACK)
        finally:
            process.kill()
    assert "Traceback" not in errors, errors
    wait_until(lambda: not any(is_running(child.pid) for child in children))
    return process.returncode, out


@pytest.mark.slow
def test_a_command_stops_whatever_it_is_doing(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(len(CASES)) as threads:
        endings = list(threads.map(lambda case: stopped(tmp_path, *case[:2]), CASES))
    assert endings == [case[2:] for case in CASES]


def test_a_process_that_runs_many_commands_has_one_watchdog():
    for _ in range(3):
        cli("--help")
    children = (child for child in psutil.Process().children() if is_running(child.pid))
    assert sum("_watchdog.py" in "".join(child.cmdline()) for child in children) == 1
