"""The tables that users extend, and how their entries reach another process."""

from __future__ import annotations

import importlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from relay_gym.core.errors import look_up

T = TypeVar("T")


class Registry(dict[str, T]):
    """Entries by name: the built-in ones, and the users'.

    A user's entry hides a built-in one, so that a name which becomes built in later stays theirs.
    `home` is the module that makes the registry. `copier` turns an entry that pickles by name into
    a function that makes it.
    """

    _all: ClassVar[dict[tuple[str, str], Registry[Any]]] = {}

    def __init__(
        self,
        home: str,
        what: str,
        built_in: Mapping[str, T] | None = None,
        copier: Callable[[T], Callable[[], T]] = lambda entry: lambda: entry,
    ) -> None:
        super().__init__(built_in or {})
        self.what, self.built_in, self._copier = what, dict(self), copier
        self._all[home, what] = self

    def declare(self, name: str, entry: T) -> None:
        """Add a built-in entry."""
        self[name] = self.built_in[name] = entry

    def register(self, name: str, entry: T) -> None:
        """Add a user's entry, in place of any other under its name."""
        self.pop(name, None)  # The users' entries stay in the order in which they came.
        self[name] = entry

    def unregister(self, name: str) -> None:
        del self[name]
        if name in self.built_in:
            self[name] = self.built_in[name]

    def look_up(self, name: str) -> T:
        """The entry, or an error that lists the valid names."""
        return look_up(self.what, name, self)

    def is_built_in(self, name: str) -> bool:
        return name in self.built_in and self.get(name) is self.built_in[name]

    @property
    def users(self) -> dict[str, T]:
        return {name: entry for name, entry in self.items() if not self.is_built_in(name)}


class Registrations:
    """Unpickling one registers all that the pickling process's user had registered."""

    def __reduce__(self) -> tuple[Callable[[bytes], Registrations], tuple[bytes]]:
        import cloudpickle

        entries = [
            (key, name, registry._copier(entry))
            for key, registry in Registry._all.items()
            for name, entry in registry.users.items()
        ]
        return _register, (cloudpickle.dumps(entries),)


def _register(entries: bytes) -> Registrations:
    for (home, what), name, make in pickle.loads(entries):
        importlib.import_module(home)
        Registry._all[home, what].register(name, make())
    return Registrations()
