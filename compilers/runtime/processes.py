"""The owner's side of worker processes: starting them, running a task, and ending them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import cloudpickle
import platformdirs

from relay_gym.compilers.runtime.tasks import (
    LoweringError,
    Outcome,
    Task,
    ToolchainError,
    Verdict,
    verdict_of_error,
)
from relay_gym.compilers.runtime.turns import lock_files, wait_for_turn
from relay_gym.compilers.runtime.worker import protocol
from relay_gym.core.errors import StorageError

_SERVER = Path(protocol.__file__).with_name("server.py")
_LENT = cloudpickle, platformdirs
"""Packages in pure Python that workers need, and that another build's Python may lack."""
_START_SECONDS = 300
_ENVIRONMENT = {
    "TOPHUB_LOCATION": "NONE",  # Relay would otherwise download tuning logs.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
_CANNOT_STORE = re.compile(
    r"StorageError: (.*)|(.{0,200}(?:No space left on device|Disk quota exceeded"
    r"|File too large|No usable temporary directory).{0,200})"
)


class WorkerLost(Exception):
    """A process died before it began a task, which another may therefore take."""


class WaitCutShort(WorkerLost):
    """A sound worker was killed while it waited for its turn, or waited at a replaced lock."""


class ForkServer:
    """A process that has imported TVM, and forks workers within milliseconds.

    It is started through `subprocess`, which also works inside daemonic processes.
    """

    def __init__(self, interpreter: str | None, task_module: str) -> None:
        """`interpreter` is that of another TVM build, or None for our own."""
        self._lock = threading.Lock()
        self._log = _log_file()
        self.control, theirs = socket.socketpair()
        self.control.settimeout(_START_SECONDS)
        arguments = [theirs.fileno(), os.getpid(), task_module, "FOREIGN" if interpreter else "OWN"]
        arguments += [Path(package.__file__ or "").parent for package in _LENT]
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [interpreter or sys.executable, _SERVER, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C is for the owner to handle.
                )
            except OSError as error:
                raise ToolchainError(f"cannot start {interpreter}: {error.strerror}") from None

    def ask(self, pid: int = 0, descriptors: tuple[int, ...] = ()) -> int:
        """Fork a worker on two descriptors and return its id, or end one and return its status."""
        with self._lock:
            answer = b""
            try:
                socket.send_fds(self.control, [pid.to_bytes(8, "big")], descriptors)
                answer = self.control.recv(8)
            except OSError:
                pass
            finally:
                if not answer:  # An answer that came late would be taken for the next one.
                    self.close()
        if not answer:
            raise WorkerLost(_tail(self._log).strip().rpartition("\n")[2] or "it was killed")
        return int.from_bytes(answer, "big")

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        """End the fork server and all its workers."""
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.control.close()

    def __del__(self) -> None:
        self._log.close()


class Worker:
    """A forked process that runs tasks, one at a time."""

    def __init__(self, server: ForkServer) -> None:
        self.tasks_run = 0
        self._server = server
        self._log = _log_file()
        self._locks = lock_files()
        self._status: int | None = None
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            self.pid = server.ask(descriptors=(theirs.fileno(), self._log.fileno()))

    def run(self, task: Task) -> Outcome:
        """Run a task. Its time limit counts from when it gets its turn on the machine."""
        self.tasks_run += 1
        self._log.truncate(0)
        request = (
            task.function,
            task.arguments,
            int(task.limits.megabytes * 2**20),
            list(map(str, self._locks)),
            task.exclusive,
        )
        loss = WorkerLost
        try:
            protocol.send(self._connection, request)
            protocol.receive(self._connection)  # It has the task, and waits.
            loss = WaitCutShort
            if not wait_for_turn(self._locks, self._connection.poll):
                raise WaitCutShort
            kind, content = protocol.receive(self._connection)
        except (EOFError, OSError):
            raise loss(_tail(self._log)[-500:] or "it was killed") from None
        seconds: dict[str, float] = defaultdict(float)
        now = time.monotonic()
        deadline = now + task.limits.seconds
        stage, fired = "", []
        while kind in ("stage", "fired"):
            if kind == "fired":
                fired.append(content)
            stage, began = content if kind == "stage" else stage, now
            kind, content = self._next_message(deadline - now)
            now = time.monotonic()
            seconds[stage] += now - began
        fields = self._ending(kind, content, stage, task)
        fields |= {"stage": stage, "seconds": dict(seconds), "fired": tuple(dict.fromkeys(fired))}
        return Outcome(**fields, node=socket.gethostname())

    def close(self) -> int:
        """End the process, and return its exit code: negative for a signal."""
        if self._status is None:
            self._status = -signal.SIGKILL
            with contextlib.suppress(WorkerLost):
                self._status = os.waitstatus_to_exitcode(self._server.ask(self.pid))
            self._connection.close()
        return self._status

    def __del__(self) -> None:
        self._log.close()

    def _next_message(self, timeout: float) -> tuple[str, Any]:
        try:
            if timeout <= 0 or not self._connection.poll(timeout):
                return "timeout", None
            kind, content = protocol.receive(self._connection)
        except (EOFError, OSError):
            return "died", None
        return kind, content

    def _ending(self, kind: str, content: Any, stage: str, task: Task) -> dict[str, Any]:
        if kind == "done":
            return {"verdict": Verdict.OK, "value": content}
        if kind == "failed":
            declared, message, log = content
            _blame_the_disk(message)
            if stage == protocol.OWN_STAGE and not declared:
                raise LoweringError(
                    f"cannot translate the graph for {task.backend.name}: {message}"
                )
            verdict = Verdict.UNSUPPORTED if declared else verdict_of_error(stage, message)
            return {"verdict": verdict, "message": message, "log": log}
        status = self.close()
        if kind == "timeout":
            return {
                "verdict": Verdict.TIMEOUT,
                "message": f"no result in {task.limits.seconds:g} s",
            }
        _blame_the_disk(log := _tail(self._log))
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return {
            "verdict": Verdict.CRASH,
            "message": f"the worker ended with {cause}",
            "log": log,
            "killed": -status in (signal.SIGKILL, signal.SIGTERM),
        }


def _blame_the_disk(text: str) -> None:
    """A worker that could not write a file has met no fault of TVM's, so it gets no verdict."""
    if found := _CANNOT_STORE.search(text):
        raise StorageError(found[1] or f"TVM cannot write a file: {found[2].strip()}")


def _log_file() -> IO[bytes]:
    """A nameless file for a process's output. It is in memory where the system allows."""
    if hasattr(os, "memfd_create"):
        file: IO[bytes] = os.fdopen(os.memfd_create("relay-gym-log"), "r+b", buffering=0)
    else:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def _tail(log: IO[bytes], size: int = 16384) -> str:
    start = max(os.fstat(log.fileno()).st_size - size, 0)
    return os.pread(log.fileno(), size, start).decode(errors="replace")
