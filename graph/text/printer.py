"""Print a graph as text that both `parse` and real Relay read."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from relay_gym.graph.ir import Array, Graph, Node, Value
from relay_gym.graph.operators import OPERATORS, get_operator
from relay_gym.graph.sizes import DEFAULT_SIZE
from relay_gym.graph.text.metadata import write_metadata

HEADER = '#[version = "0.0.5"]'

_KEYWORDS = {"let", "fn", "def", "if", "else", "type", "match", "extern", "free_var"}
_KEYWORDS |= {"ref", "ref_read", "ref_write"}
_SUFFIXES = {"float16": "f16", "float32": "f", "float64": "f64"}
_SUFFIXES |= {"int16": "i16", "int32": "", "int64": "i64"}

# Attributes for which Relay's parser has no default, or not the one that its Python API has.
_ALWAYS_PRINTED = {"axes", "padding", "roi", "units"}


def to_relay(graph: Graph) -> str:
    """Relay text that `parse` turns into an equal graph.

    The arguments of `@main` are the inputs and then the parameters, whose data is left out.
    """
    lines, _, tensors = _program(graph)
    if tensors:
        lines += ["", "#[metadata]", write_metadata(tensors)]
    return "\n".join([HEADER, *lines]) + "\n"


def listing(graph: Graph) -> tuple[str, dict[int, str]]:
    """The program with its types and without its metadata, and each value's name by its id."""
    lines, names, _ = _program(graph)
    for number, node in enumerate(graph.nodes, 1):
        lines[number] += f"  // {', '.join(str(value.type) for value in node.outputs)}"
    return "\n".join(lines), {id_: name.partition(" /*")[0] for id_, name in names.items()}


def _program(graph: Graph) -> tuple[list[str], dict[int, str], list[Array]]:
    """The lines of `@main`, how they mention each value, and the tensors for the metadata."""
    arguments = graph.inputs + graph.parameters
    names = dict(_argument_names(arguments))
    signature = ", ".join(_declaration(value, names[value.id]) for value in arguments)
    tensors: list[Array] = []

    def stored(data: Array) -> str:
        tensors.append(data)
        return f"meta[relay.Constant][{len(tensors) - 1}]"

    def mention(value: Value) -> str:
        if value.id not in names:
            data = np.asarray(value.data)
            names[value.id] = _literal(data) or f"{stored(data)} /* ty={value.type} */"
        return names[value.id]

    lines = [f"def @main({signature}) {{"]
    for number, node in enumerate(graph.nodes):
        operator = get_operator(node.op)
        operands = [mention(value) for value in node.inputs]
        if operator.operands is None:
            operands = [_tuple(operands)]
        scalars = {name: np.array(node.attrs[name], node.dtype) for name in operator.scalars}
        operands += [_literal(data) or stored(data) for data in scalars.values()]
        operands += [f"{name}={stored(data)}" for name, data in scalars.items()]
        lines.append(f"  %{number} = {node.op}({', '.join([*operands, *_attributes(node)])});")
        is_tuple = operator.returns_tuple and not operator.bare(node.attrs)
        for index, value in enumerate(node.outputs):
            names[value.id] = f"%{number}.{index}" if is_tuple else f"%{number}"
    outputs = [mention(value) for value in graph.outputs]
    lines += [f"  {outputs[0] if len(outputs) == 1 else _tuple(outputs)}", "}"]
    return lines, names, tensors


def is_printed(text: str) -> bool:
    """Whether the text is laid out as `to_relay` does it, which people and Relay itself do not."""
    lines = text.partition("\n#[metadata]\n")[0].splitlines()
    return (
        len(lines) >= 4
        and (lines[0], lines[-1]) == (HEADER, "}")
        and re.fullmatch(r"def @main\((?!.*\) -> ).*\) \{", lines[1]) is not None
        and all(re.fullmatch(rf"  %{n} = [\w.]+\(.*\);", s) for n, s in enumerate(lines[2:-2]))
        and re.fullmatch(r"  (?![a-z_.\d]+\()\S.*", lines[-2]) is not None
    )


def _argument_names(arguments: tuple[Value, ...]) -> Iterator[tuple[int, str]]:
    """Each argument's own name, or an unused one like it if Relay cannot read that."""
    taken = {value.name for value in arguments} | _KEYWORDS
    for value in arguments:
        name = re.sub(r"^(?=\d)", "v", re.sub(r"\W", "_", value.name, flags=re.ASCII))
        if name != value.name or name in _KEYWORDS:
            while name in taken:
                name += f"_{value.id}"
            taken.add(name)
        yield value.id, f"%{name}"


def _declaration(value: Value, written: str) -> str:
    marks = ["parameter"] if value.kind == "parameter" else []
    if written[1:] != value.name:
        marks.append(f"name={_quoted(value.name)}")
    axes = list(itertools.zip_longest(value.symbols, value.shape))
    if (unknown := [axis for axis in axes if axis[0]]) != [("?", DEFAULT_SIZE)] * len(unknown):
        marks += [f"{_quoted(symbol)}={size}" for symbol, size in unknown]
    shape = ", ".join("?" if symbol else str(size) for symbol, size in axes)
    comment = f" /* {' '.join(marks)} */" if marks else ""
    return f"{written}: Tensor[({shape}), {value.dtype}]{comment}"


def _quoted(name: str) -> str:
    """With no star in it, a name cannot end a comment."""
    return json.dumps(name).replace("*", r"\u002a")


def _tuple(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _attributes(node: Node) -> Iterator[str]:
    declared, printed = OPERATORS[node.op].attrs, OPERATORS[node.op].printed
    for name, value in node.attrs.items():
        if name in OPERATORS[node.op].scalars:
            continue
        if value != declared[name].default or name in _ALWAYS_PRINTED or name in printed:
            yield f"{name}={attribute_text(value)}"
    if holder := OPERATORS[node.op].relay_attrs:
        yield f'attrs_type_key="{holder}"'


def attribute_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(attribute_text, value))}]"
    if isinstance(value, float):
        suffix = "f" if _ordinary(value) or math.isinf(value) else "f64"
        return repr(value).removesuffix(".0") + suffix
    return json.dumps(value) if isinstance(value, str) else str(value)


def _ordinary(number: float) -> bool:
    """Relay refuses literals near the ends of a type's range."""
    return number == 0 or 1e-30 < abs(number) < 1e30


def _literal(data: Array) -> str:
    """A scalar as a literal that reads back exactly, or "" if Relay has none for it."""
    if data.shape:
        return ""
    text, suffix = str(data[()]), _SUFFIXES.get(data.dtype.name)
    if suffix is None:
        return text if data.dtype == bool else ""
    if data.dtype.kind == "i":
        return text + suffix if data > np.iinfo(data.dtype).min else ""
    exact = _ordinary(float(text)) and data.dtype.type(float(text)) == data
    return text.removesuffix(".0") + suffix if exact else ""
