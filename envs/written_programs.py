"""Relay programs in a conversation: how a prompt explains them, and where a reply has one."""

from __future__ import annotations

import contextlib
import inspect
import json
import re
import string
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from relay_gym.core.errors import Notice, UsageError
from relay_gym.envs.answers import without_thoughts
from relay_gym.graph.ir import Graph
from relay_gym.graph.operators import get_operator
from relay_gym.graph.operators.attributes import REQUIRED
from relay_gym.graph.text.printer import attribute_text
from relay_gym.graph.text.reader import read_graph

_MAX_STEPS = 20_000
_HEAD = re.compile(
    r"\b(?:def\s+(?P<name>@[\w.]+)|fn)\s*\((?P<signature>(?>(?!def\s+@)[^{}`])*+)(?P<body>\{)?"
)
_IN_BODY = re.compile(r"//.*|/\*.*?(?:\*/|$)|[{}]|(?P<cut>```|~~~|\bdef\s+@|\Z)", re.MULTILINE)
_BLANK = re.compile(r"(?>\s|//.*)*+")
_METADATA = re.compile(r"\s*#\[metadata\]\s*")


def fenced(program: str) -> str:
    return f"```relay\n{program.strip()}\n```"


def signature(name: str) -> str:
    """A call of the operator, with the defaults of its attributes, and ... for a required one."""
    operator = get_operator(name)
    operands, count = ["(a, b, ...)"], operator.operands
    if count is not None:
        for function in operator.reference, operator.infer:
            with contextlib.suppress(ValueError):  # NumPy's own functions have no signature.
                parameters = inspect.signature(function).parameters.values()
                operands = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]
            if len(operands := [x for x in operands if x not in operator.attrs]) == count:
                break
        operands = operands if len(operands) == count else [*string.ascii_lowercase[:count]]
    attributes = (
        f"{key}={'...' if kind.default is REQUIRED else attribute_text(kind.default)}"
        for key, kind in operator.attrs.items()
    )
    return f"{name}({', '.join([*operands, *attributes])})"


def last_program(reply: str) -> Graph:
    """The last program in a reply, without the words around it."""
    reply = without_thoughts(reply, lambda text: any(_functions(text)))
    functions = list(_functions(reply))
    if not (functions := [each for each in functions if each.name] or functions):
        raise UsageError("the reply holds no program that begins with def @main")
    name, start, end = functions.pop()
    names = {name}
    for earlier in reversed(functions):  # Those that stand right before it belong to its module.
        if earlier.name in names or not _BLANK.fullmatch(reply, earlier.end, start):
            break
        names.add(earlier.name)
        start = earlier.start
    if metadata := _METADATA.match(reply, end):
        with contextlib.suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(reply, metadata.end())[1]
    with warnings.catch_warnings(action="ignore", category=Notice):
        return read_graph(reply[start:end], max_steps=_MAX_STEPS)


class _Function(NamedTuple):
    name: str | None
    start: int
    end: int


def _functions(text: str) -> Iterator[_Function]:
    """The outermost ones, whole or cut short. A mention in a sentence has no body."""
    end = 0
    while head := _HEAD.search(text, end):
        end, depth = head.end(), 1
        if head["body"] and _is_signature(head["signature"]):
            for token in _IN_BODY.finditer(text, end):
                depth += (token[0] == "{") - (token[0] == "}")
                end = token.end() if token["cut"] is None else token.start()
                if not depth or token["cut"] is not None:
                    break
            yield _Function(head["name"], head.start(), end)


def _is_signature(text: str) -> bool:
    """Whether only a type or a comment follows the bracket that closes the arguments."""
    depth = 1
    for bracket in re.finditer(r"[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return text[bracket.end() :].lstrip()[:2] in ("", "->", "/*", "//")
    return False
