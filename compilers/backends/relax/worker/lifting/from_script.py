"""The task that runs a user's TVMScript, and lifts the module that it defines."""

from __future__ import annotations

import ast
import re
import runpy
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tvm
from tvm import relax
from tvm.script import ir, tirx
from tvm.script import relax as relax_script
from tvm.tirx.layout import Axis

from relay_gym.compilers.backends.relax.worker.lifting.unknown_sizes import (
    with_unknown_sizes,
)
from relay_gym.compilers.backends.relax.worker.lifting.walk import entry, lift, symbols_of
from relay_gym.compilers.runtime.worker.protocol import OWN_STAGE, stage
from relay_gym.graph.ir import Graph

_USUAL_NAMES = {
    "I": ir,
    "R": relax_script,
    "T": tirx,
    "TypeVar": TypeVar,
    "Axis": Axis,
    "np": np,
    "relax": relax,
    "tvm": tvm,
}
_FENCED = re.compile(r"^ *```.*\n((?s:.*?))^ *```", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # `IRModule.show` prints them.
_DECORATOR = re.compile(r"\b(ir_module|function|prim_func)\b")

Definition = ast.ClassDef | ast.FunctionDef


def imported(text: str, dims: Mapping[str, int], default: int) -> tuple[Graph, list[str]]:
    """The graph, and the names of its unknown sizes, which `dims` binds or else `default`."""
    module = module_of(text)
    stage(OWN_STAGE)
    sizes = {symbol.name: dims.get(symbol.name, default) for symbol in symbols_of(entry(module))}
    symbols = {
        parameter.name: [getattr(size, "name", "") for size in _shape(parameter.ty)]
        for parameter in entry(module).params
    }
    return with_unknown_sizes(lambda at: lift(module, sizes=at), sizes, symbols), list(sizes)


def _shape(type_: Any) -> Any:
    return getattr(getattr(type_, "shape", None), "values", ())


def module_of(text: str) -> tvm.IRModule:
    """The first module that a script defines."""
    stage("infer")
    text = _COLOUR.sub("", text)
    text = next(filter(_DECORATOR.search, _FENCED.findall(text)), text)
    text = textwrap.dedent(text.replace("\xa0", " "))
    text = text.replace('dtype="void"', "dtype=None")  # As older releases print it.
    source, name = _up_to_the_module(text)
    if "metadata[" in source and not re.search(r"^metadata *=", source, re.MULTILINE):
        raise ValueError("its constants were left out: print it with script(show_meta=True)")
    with tempfile.TemporaryDirectory() as folder:  # TVM reads the source of what is decorated.
        (path := Path(folder, "script.py")).write_text(source, "utf-8")
        try:
            names = runpy.run_path(str(path), _USUAL_NAMES)
        except SystemExit:
            raise ValueError("the script exits before it has defined a module") from None
    found: list[Any] = [names[name]] if name else list(names.values())
    for item in found:
        if isinstance(item, tvm.IRModule):
            return item
        if isinstance(item, tvm.ir.BaseFunc):
            return tvm.IRModule({"main": item})
    raise ValueError("it defines no IRModule and no Relax function")


def _up_to_the_module(text: str) -> tuple[str, str | None]:
    """The script without what follows its first module, and that module's name.

    What follows builds and runs the module, which is where a reported fault would strike.
    """
    tree, lines = ast.parse(text, "the script"), text.split("\n")
    definitions = [node for node in ast.walk(tree) if isinstance(node, Definition) and _tvms(node)]
    if not definitions:
        return text, None
    first = min(definitions, key=lambda d: ("prim_func" in _tvms(d), d.col_offset, d.lineno))
    around = next(node for node in tree.body if (node.end_lineno or 0) >= first.lineno)
    for node in tree.body:  # These names are given, whatever their TVM called the modules.
        if _imports_usual_names(node):
            _blank(lines, node.lineno, node.end_lineno or 0)
    start = first.decorator_list[0].lineno
    if around is not first:  # It stands in a test function, which is not called.
        decorators = getattr(around, "decorator_list", [])
        _blank(lines, min(node.lineno for node in [around, *decorators]), start - 1)
    body = [
        line.removeprefix(" " * first.col_offset) for line in lines[start - 1 : first.end_lineno]
    ]
    return "\n".join([*lines[: start - 1], *body, ""]), first.name


def _imports_usual_names(node: ast.stmt) -> bool:
    return (
        isinstance(node, ast.ImportFrom)
        and (node.module or "").startswith("tvm.script")
        and all((alias.asname or alias.name) in _USUAL_NAMES for alias in node.names)
    )


def _tvms(definition: Definition) -> list[str]:
    """Those of its decorators that are TVMScript's."""
    return _DECORATOR.findall(" ".join(map(ast.unparse, definition.decorator_list)))


def _blank(lines: list[str], first: int, last: int) -> None:
    lines[first - 1 : last] = [""] * (last - first + 1)
