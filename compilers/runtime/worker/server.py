"""A fork server: a process that imports TVM once, and forks a worker whenever its owner asks.

Run as `python server.py CONTROL_FD OWNER_PID TASK_MODULE OWN|FOREIGN PACKAGE_FOLDER...`. It ends,
with all its workers, when its owner does.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import fcntl
import gc
import importlib.abc
import importlib.machinery
import os
import resource
import signal
import socket
import sys
import traceback
import types
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_PROTOCOL = "relay_gym.compilers.runtime.worker.protocol"
_BUILD = "relay_gym.compilers.runtime.worker.build"
_PR_SET_PDEATHSIG = 1


def main() -> None:
    descriptor, owner_pid, task_module, interpreter, *lent = sys.argv[1:]
    sys.path.pop(0)
    sys.modules["torch"] = None  # type: ignore[assignment]  # TVM would load it: 2 s and 200 MB
    if interpreter == "FOREIGN":
        _expose_worker_folders()
        sys.meta_path.append(_Lender(lent))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    module = importlib.import_module(task_module)
    del sys.modules["torch"]  # Some libraries take any entry there for the real module.
    getattr(module, "warm_up", lambda: None)()
    importlib.import_module(_BUILD).identity()
    gc.freeze()  # Collections in a worker would otherwise copy every page that it inherits.
    try:
        _serve_owner(socket.socket(fileno=int(descriptor)), int(owner_pid))
    finally:
        os.killpg(0, signal.SIGKILL)


def _expose_worker_folders() -> None:
    """Let a Python without relay-gym import them, and run none of the packages around them."""
    root = Path(__file__).parents[3]
    for folder in root.glob("compilers/**/worker"):
        for package in folder.relative_to(root).parents:
            name = ".".join(("relay_gym", *package.parts))
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(root / package)]


class _Lender(importlib.abc.MetaPathFinder):
    """Finds some of the owner's packages, and none of those beside them, such as its TVM."""

    def __init__(self, folders: list[str]) -> None:
        self._places = {Path(folder).name: [str(Path(folder).parent)] for folder in folders}

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        return importlib.machinery.PathFinder.find_spec(name, self._places.get(name, []))


def _serve_owner(control: socket.socket, owner_pid: int) -> None:
    """A request with descriptors asks for a worker; one without names a worker to end."""
    control.settimeout(0.5)
    while os.getppid() == owner_pid:
        try:
            request, descriptors, *_ = socket.recv_fds(control, 8, 2)
        except socket.timeout:  # noqa: UP041  (it is not TimeoutError before Python 3.10)
            continue
        if not request:
            return
        if descriptors:
            answer = _fork_worker(control, *descriptors)
        else:
            pid = int.from_bytes(request, "big")
            os.kill(pid, signal.SIGKILL)
            answer = os.waitpid(pid, 0)[1]
        control.sendall(answer.to_bytes(8, "big"))


def _fork_worker(control: socket.socket, channel: int, log: int) -> int:
    pid = os.fork()
    if pid:
        os.close(channel)
        os.close(log)
        return pid
    try:
        control.close()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            with contextlib.suppress(OSError):  # If memory runs out, the system ends workers first.
                Path("/proc/self/oom_score_adj").write_text("1000")
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable()
        _serve_tasks(Connection(channel))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve_tasks(connection: Connection) -> None:
    protocol: Any = importlib.import_module(_PROTOCOL)
    protocol.owner = connection
    inherited = _address_space()
    while True:
        _serve_task(protocol, connection, inherited)


def _serve_task(protocol: Any, connection: Connection, inherited: int) -> None:
    """What earlier tasks have left behind counts against the limit of this one."""
    function, arguments, memory, locks, exclusive = protocol.receive(connection)
    protocol.send(connection, ("waiting", None))
    with _machine(locks, exclusive):
        protocol.stage(protocol.OWN_STAGE)
        try:
            module, name = function.split(":")
            task = getattr(importlib.import_module(module), name)
            with _address_space_within(inherited + memory):
                reply = ("done", task(**arguments))
        except Exception as error:
            declared = isinstance(error, protocol.Unsupported)
            message = str(error) if declared else f"{type(error).__name__}: {error}"
            reply = ("failed", (declared, message, traceback.format_exc()))
    protocol.send(connection, reply)


def _address_space() -> int:
    if sys.platform != "linux":
        return 0
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


@contextlib.contextmanager
def _address_space_within(size: int) -> Iterator[None]:
    """Only Linux enforces it."""
    soft, hard = before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and (soft == resource.RLIM_INFINITY or size < soft):
        resource.setrlimit(resource.RLIMIT_AS, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextlib.contextmanager
def _machine(locks: list[str], exclusive: bool) -> Iterator[None]:
    """Share the machine with this user's other workers, or have it alone.

    A task that waits to be alone holds the gate, so that no new task overtakes it.
    """
    with contextlib.ExitStack() as files:
        with contextlib.suppress(OSError, ValueError):  # With no locks, tasks do not take turns.
            gate, room = (files.enter_context(open(path, "a")) for path in locks)
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(room, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            fcntl.flock(gate, fcntl.LOCK_UN)
            os.utime(room.fileno())  # Those who wait see that the queue moves.
        yield


if __name__ == "__main__":
    main()
