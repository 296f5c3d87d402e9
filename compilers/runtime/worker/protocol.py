"""What an owner and its workers say to each other.

Like `server.py`, this also runs under the interpreter of another TVM build, so it needs only
Python 3.9 and NumPy. Messages are pickled, and pass only between processes of one owner.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

OWN_STAGE = "lower"
"""The stage in which our own code translates a graph. A failure there is not TVM's."""

NOTHING_RAN = "it compiles, but nothing ran"
"""How the message starts for a program that is `Unsupported` only at the run."""

owner: Connection | None = None
"""In a worker: the connection to its owner."""


class Unsupported(Exception):
    """Raised in a task for a valid program that the back end cannot express."""


def stage(name: str) -> None:
    """In a task: say what starts now, so that an error, a crash or a hang is put down to it.

    The stages are "lower", "infer", "target", "pass:NAME", "compile" and "run".
    """
    if owner is not None:
        send(owner, ("stage", name))


def fired(name: str) -> None:
    """In a task: say that a pass has changed the program."""
    if owner is not None:
        send(owner, ("fired", name))


def send(connection: Connection, message: object) -> None:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(message)
    connection.send_bytes(buffer.getbuffer())
    for array in pickler.arrays:
        rest = _bytes_of(np.ascontiguousarray(array))
        while rest:
            rest = rest[os.write(connection.fileno(), rest) :]


def receive(connection: Connection) -> Any:
    return _Unpickler(connection).load()


class _Pickler(pickle.Pickler):
    """Leaves the numbers of arrays out, to follow the message as plain bytes.

    That copies no weights, and NumPy's own pickles differ between its versions.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.arrays: list[Any] = []

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            self.arrays.append(item)
            return _array, (item.shape, item.dtype.str)
        if isinstance(item, np.generic):
            return type(item.item()), (item.item(),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, connection: Connection) -> None:
        super().__init__(io.BytesIO(connection.recv_bytes()))
        self._descriptor = connection.fileno()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_array, self._descriptor) if found is _array else found


def _array(descriptor: int, shape: tuple[int, ...], dtype: str) -> Any:
    array = np.empty(shape, dtype)
    rest = _bytes_of(array)
    while rest:
        if not (count := os.readv(descriptor, [rest])):
            raise EOFError
        rest = rest[count:]
    return array


def _bytes_of(array: Any) -> memoryview:
    return memoryview(array.reshape(-1).view("uint8"))
