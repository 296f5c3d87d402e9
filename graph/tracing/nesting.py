"""Finding the tensors in nested arguments and results, and in a function's surroundings."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from relay_gym.core.errors import UsageError
from relay_gym.graph.tracing.terms import Term

_MAX_DEPTH = 6
_BARREN = (types.ModuleType, type, str, bytes, int, float)


def children(nest: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and items, or None for anything else."""
    if isinstance(nest, tuple | list):
        return list(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))
    if isinstance(nest, Mapping):
        return list(nest.items())
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type | Term):
        return [(field.name, getattr(nest, field.name)) for field in dataclasses.fields(nest)]
    return None


def leaves(nest: Any) -> Iterator[Any]:
    if (items := children(nest)) is None:
        yield nest
    for _, item in items or ():
        yield from leaves(item)


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """A like nest, with `function(leaf)` for each leaf."""
    return _mapped_by_name(lambda _, leaf: function(leaf), nest, "")


def map_arguments(
    function: Callable[[str, Any], Any], program: Any, args: Any, kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments with `function(name, leaf)` for each leaf, named as `program` names them."""
    names = [f"input_{index}" for index in range(len(args))]
    try:
        signature = inspect.signature(program)
    except (TypeError, ValueError):  # Functions written in C often have none.
        signature = None
    if signature is not None:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"the examples do not fit the arguments: {error}") from None
        for index, parameter in enumerate(list(signature.parameters.values())[: len(args)]):
            if parameter.kind == parameter.VAR_POSITIONAL:
                names[index:] = [f"{parameter.name}_{i}" for i in range(len(args) - index)]
                break
            names[index] = parameter.name
    return (
        [_mapped_by_name(function, arg, name) for name, arg in zip(names, args, strict=True)],
        {name: _mapped_by_name(function, arg, name) for name, arg in kwargs.items()},
    )


def _mapped_by_name(function: Callable[[str, Any], Any], nest: Any, name: str) -> Any:
    if (items := children(nest)) is None:
        return function(name, nest)
    new = {key: _mapped_by_name(function, item, f"{name}_{key}") for key, item in items}
    if all(new[key] is item for key, item in items):
        return nest
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))(new.values())
    if isinstance(nest, Mapping) and not isinstance(nest, MutableMapping):
        return new
    twin = copy.copy(nest)
    for key, item in new.items():
        if isinstance(twin, MutableMapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)  # The dataclass may be frozen.
    return twin


def closed_over(
    program: Any, kind: type | tuple[type, ...], members: Callable[[Any], Any] = lambda thing: None
) -> dict[int, tuple[str, Any]]:
    """The objects of a class that a program can reach, by id, with the shortest names first.

    `members(thing)` may give the named parts of an object whose attributes would mislead.
    """
    found, seen = {}, {}
    pending = collections.deque([("", program, 0)])
    while pending:
        name, thing, depth = pending.popleft()
        if id(thing) in seen or depth > _MAX_DEPTH or isinstance(thing, _BARREN):
            continue
        seen[id(thing)] = thing  # An id is unique only while its object lives.
        if isinstance(thing, kind):
            found[id(thing)] = (name or "weight", thing)
        elif (captured := _captured(thing)) is not None:
            pending += ((key, item, depth + 1) for key, item in captured)
        else:
            parts = members(thing) or children(thing) or getattr(thing, "__dict__", {}).items()
            pending += ((f"{name}.{key}".lstrip("."), item, depth + 1) for key, item in parts)
    return found


def _captured(thing: Any) -> list[tuple[str, Any]] | None:
    """What a function holds or names, or None if `thing` is no function."""
    if isinstance(thing, types.MethodType):
        return [("", thing.__self__), ("", thing.__func__)]
    if isinstance(thing, functools.partial):
        return [("", thing.func), *(("", arg) for arg in thing.args), *thing.keywords.items()]
    if not isinstance(thing, types.FunctionType):
        return None
    code, found = thing.__code__, []
    for key, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            found.append((key, cell.cell_contents))
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    used = [key for part in (code, *inner) for key in part.co_names]
    found += [(key, thing.__globals__[key]) for key in used if key in thing.__globals__]
    defaults = zip(
        code.co_varnames[: code.co_argcount][::-1], (thing.__defaults__ or ())[::-1], strict=False
    )
    return [*found, *defaults]
