"""What an owner and its workers say to each other.

Like `server.py`, this also runs under the interpreter of another TVM build, so it needs only
Python 3.9 and NumPy. Messages are pickled, and pass only between processes of one owner.
"""

from __future__ import annotations

import io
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
    _Pickler(buffer, protocol=5).dump(message)
    connection.send_bytes(buffer.getbuffer())


def receive(connection: Connection) -> Any:
    return pickle.loads(connection.recv_bytes())


class _Pickler(pickle.Pickler):
    """Sends arrays as plain bytes, since NumPy's own pickles differ between its versions."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return _array, (bytearray(item.tobytes()), item.dtype.str, item.shape)
        if isinstance(item, np.generic):
            return type(item.item()), (item.item(),)
        return NotImplemented


def _array(data: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(data, dtype).reshape(shape)
