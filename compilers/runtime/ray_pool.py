"""A pool whose workers run on the nodes of a Ray cluster."""

from __future__ import annotations

import dataclasses
import ipaddress
import logging
import os
import signal
import socket
import threading
import time
from typing import Any

from relay_gym.compilers.runtime.pool import LocalPool
from relay_gym.compilers.runtime.tasks import Outcome, Task, ToolchainError, Verdict
from relay_gym.core.errors import Error, UsageError, whole_number

SECONDS_WITHOUT_NODES = 120
"""A task waits this long for a node to join a cluster that has none with a CPU."""

_SECONDS_BETWEEN_SURVEYS = 2
_MOST_REFUSALS = 4
"""The task itself may be what exhausts each node."""


class _Host:
    """An actor that holds one node's `LocalPool`, so that the node imports TVM once."""

    def __init__(self, size: int) -> None:
        self._pool = LocalPool(size)

    def run(self, task: Task) -> Outcome | Error:
        try:
            return self._pool.run(task)
        except Error as error:  # Ray would wrap it in a class of its own.
            return error


@dataclasses.dataclass
class _Node:
    name: str
    host: Any
    slots: int
    busy: int = 0


class RayPool:
    """One worker for each CPU of each node, or `size` at most. Nodes may come and go.

    A task is a pure function, and its outcome is returned once. So a task whose node is lost is
    simply run again on another. Every node needs the same relay-gym installed.

    The oldest node stands for the cluster, whose processors may differ. It gets the exclusive
    tasks, which measure time, and those that ask about the machine. It also gets any task that
    uses an instruction which another node lacks.
    """

    def __init__(self, address: str, size: int | None = None) -> None:
        self._ray = _connect(address)
        self._most = None if size is None else whole_number("workers", size, 1)
        self._nodes: dict[str, _Node] = {}
        self._changed = threading.Condition()
        self._survey()

    @property
    def size(self) -> int:
        return self._most or max(sum(node.slots for node in list(self._nodes.values())), 1)

    def run(self, task: Task) -> Outcome:
        errors, refusals = self._ray.exceptions, 0
        on_oldest = task.exclusive or task.about_machine or not task.arguments
        while True:
            node = self._claim(on_oldest)
            try:
                result: Outcome | Error = self._ray.get(node.host.run.remote(task))
            except (errors.RayActorError, errors.NodeDiedError) as error:
                self._lose(node, error)
                continue
            except (errors.OutOfMemoryError, errors.ActorUnschedulableError) as error:
                self._lose(node, error)
                if (refusals := refusals + 1) < _MOST_REFUSALS:
                    continue
                message = f"Ray keeps ending the task: {type(error).__name__}"
                return Outcome(Verdict.CRASH, message=message, killed=True, node=node.name)
            except errors.ObjectLostError:
                continue
            finally:
                with self._changed:
                    node.busy -= 1
                    self._changed.notify_all()
            if isinstance(result, Error):
                raise result
            if on_oldest or "SIGILL" not in result.message:
                return dataclasses.replace(result, node=node.name)
            on_oldest = True

    def close(self) -> None:
        with self._changed:
            for node in self._nodes.values():
                self._ray.kill(node.host)
            self._nodes.clear()
        self._ray.shutdown()

    def _claim(self, on_oldest: bool) -> _Node:
        deadline = time.monotonic() + SECONDS_WITHOUT_NODES
        with self._changed:
            while True:
                if time.monotonic() - self._surveyed > _SECONDS_BETWEEN_SURVEYS:
                    self._survey()
                nodes = list(self._nodes.values())
                free = [
                    node for node in nodes[: 1 if on_oldest else None] if node.busy < node.slots
                ]
                if free:
                    node = min(free, key=lambda node: node.busy / node.slots)
                    node.busy += 1
                    return node
                if nodes:
                    deadline = time.monotonic() + SECONDS_WITHOUT_NODES
                elif time.monotonic() > deadline:
                    raise ToolchainError("the Ray cluster has no node with a CPU")
                self._changed.wait(_SECONDS_BETWEEN_SURVEYS)

    def _survey(self) -> None:
        """Start a host on each living node that has none."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._surveyed = time.monotonic()
        for entry in self._ray.nodes():
            slots, name = int(entry["Resources"].get("CPU", 0)), entry["NodeID"]
            if entry["Alive"] and slots and name not in self._nodes:
                # It reserves no CPU: another job that holds one must not block the whole node.
                options = {"num_cpus": 0, "max_concurrency": slots}
                place = NodeAffinitySchedulingStrategy(name, soft=False)
                host = self._ray.remote(_Host).options(**options, scheduling_strategy=place)
                self._nodes[name] = _Node(name, host.remote(slots), slots)

    def _lose(self, node: _Node, error: Any) -> None:
        if getattr(error, "actor_init_failed", False):
            cause = str(error).strip().rpartition("\n")[2]
            raise ToolchainError(f"relay-gym does not start on a node of the cluster: {cause}")
        with self._changed:
            if self._nodes.get(node.name) is node:
                del self._nodes[node.name]


def _connect(address: str) -> Any:
    """Join a running cluster, and never start one."""
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or "://" in host or int(port) > 65535:
        raise UsageError(f"a Ray address is the HOST:PORT of the head node, not {address!r}")
    try:  # Ray itself would retry for minutes.
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as probe:
            own_address = probe.getsockname()[0]
    except OSError as error:
        raise UsageError(f"no Ray cluster answers at {address}: {error}") from None
    # Ray finds a machine's address by way of a public server, unless it is given one that is not
    # loopback, or is told that the cluster stays on this machine.
    if ipaddress.ip_address(own_address).is_loopback:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs the `ray` extra: pip install '.[ray]'") from None
    handler = signal.getsignal(signal.SIGTERM)
    try:
        quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
        ray.init(address, _node_ip_address=own_address, **quiet)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise UsageError(f"cannot join the Ray cluster at {address}: {error}") from None
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's ends the process at once.
            signal.signal(signal.SIGTERM, handler)
    return ray
