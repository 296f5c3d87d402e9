"""The owner's side of worker processes: starting them, running a task, and ending them."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import platformdirs

from relay_gym.compilers.runtime import memory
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
_SECONDS_BETWEEN_LOOKS = 0.05
"""So often, the memory of a busy worker is held against the machine's."""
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


class MachineShort(Exception):
    """A large worker was ended because the machine was running out of memory."""


class Output:
    """A pipe for what a process prints. Only the end is kept, however much there is."""

    _KEPT = 16384

    def __init__(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._reader, self.writer = open(reader, "rb", 0), open(writer, "wb", 0)  # noqa: SIM115
        self._tail = b""

    def follow(self, channel: Connection | socket.socket, seconds: float) -> bool:
        """Read on until `channel` has something to read. False if `seconds` pass first."""
        deadline, sources = time.monotonic() + seconds, [channel, self._reader.fileno()]
        while channel not in (ready := wait(sources, deadline - time.monotonic())):
            if ready and not self._read():
                sources.pop()
            if time.monotonic() >= deadline:
                return False
        return True

    def take(self) -> str:
        """The end of what has been printed since the last call."""
        self._read()
        tail, self._tail = self._tail, b""
        return tail.decode(errors="replace")

    def __del__(self) -> None:
        self._reader.close()

    def _read(self) -> bool:
        """False once no process can write any more."""
        data = self._reader.read(1 << 16)  # A pipe holds no more.
        self._tail = (self._tail + (data or b""))[-self._KEPT :]
        return data != b""


class ForkServer:
    """A process that has imported TVM, and forks workers within milliseconds.

    It is started through `subprocess`, which also works inside daemonic processes.
    """

    def __init__(self, interpreter: str | None, task_module: str) -> None:
        """`interpreter` is that of another TVM build, or None for our own."""
        self._lock = threading.Lock()
        self._output = Output()
        self.control, theirs = socket.socketpair()
        arguments = [theirs.fileno(), os.getpid(), task_module, "FOREIGN" if interpreter else "OWN"]
        arguments += [Path(package.__file__ or "").parent for package in _LENT]
        with theirs, self._output.writer:
            try:
                self.process = subprocess.Popen(
                    [interpreter or sys.executable, _SERVER, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output.writer,
                    stderr=self._output.writer,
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
                if self._output.follow(self.control, _START_SECONDS):
                    answer = self.control.recv(8)
            except (OSError, ValueError):  # Another thread may have closed it.
                pass
            finally:
                if not answer:  # An answer that came late would be taken for the next one.
                    self.close()
        if not answer:
            raise WorkerLost(self._output.take().strip().rpartition("\n")[2] or "it was killed")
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


class Worker:
    """A forked process that runs tasks, one at a time."""

    def __init__(self, server: ForkServer) -> None:
        self.tasks_run = 0
        self._server = server
        self._output = Output()
        self._locks = lock_files()
        self._status: int | None = None
        self._next_look = 0.0
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs, self._output.writer as writer:
            self.pid = server.ask(descriptors=(theirs.fileno(), writer.fileno()))
        self._inherited = memory.private_bytes(self.pid)

    @property
    def growth(self) -> int:
        """The bytes that it holds beyond those of TVM itself."""
        return memory.private_bytes(self.pid) - self._inherited

    def crowds_the_machine(self) -> bool:
        return self.growth > memory.SMALL and memory.machine_memory().spare < 0

    def run(self, task: Task) -> Outcome:
        """Run a task. Its time limit counts from when it gets its turn on the machine."""
        self.tasks_run += 1
        self._output.take()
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
            if not self._has_message(_START_SECONDS):
                raise EOFError
            protocol.receive(self._connection)  # It has the task, and waits.
            loss = WaitCutShort
            if not wait_for_turn(self._locks, self._has_message):
                raise WaitCutShort
            kind, content = protocol.receive(self._connection)
        except (EOFError, OSError):
            raise loss(self._output.take()[-500:] or "it was killed") from None
        seconds: dict[str, float] = defaultdict(float)
        now = time.monotonic()
        deadline = now + task.limits.seconds
        stage, fired = "", []
        while kind in ("stage", "fired"):
            if kind == "fired":
                fired.append(content)
            stage, began = content if kind == "stage" else stage, now
            kind, content = self._next_message(deadline)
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

    def _has_message(self, seconds: float) -> bool:
        return self._output.follow(self._connection, seconds)

    def _next_message(self, deadline: float) -> tuple[str, Any]:
        while (now := time.monotonic()) < deadline:
            if now >= self._next_look:
                self._next_look = now + _SECONDS_BETWEEN_LOOKS
                if self.crowds_the_machine():
                    raise MachineShort
            if self._has_message(min(deadline, self._next_look) - now):
                break
        else:
            return "timeout", None
        try:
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
            if stage == protocol.OWN_STAGE and memory.RAN_OUT.search(message):
                declared, message = True, f"it is past the limit of {task.limits.megabytes} MB"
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
        _blame_the_disk(log := self._output.take())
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
