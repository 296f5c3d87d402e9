"""Turn Relay text into a graph: inline its functions, open its tuples and check its types."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from relay_gym.core.errors import (
    Error,
    FormatError,
    Notice,
    TypeCheckError,
    UnsupportedOperation,
    UsageError,
)
from relay_gym.graph.builder import GraphBuilder
from relay_gym.graph.ir import Array, Graph, TensorType, Value
from relay_gym.graph.operators import get_operator
from relay_gym.graph.operators.registry import MAX_RANK
from relay_gym.graph.sizes import DEFAULT_SIZE, checked_dims
from relay_gym.graph.text import syntax
from relay_gym.graph.text.grammar import Parser, commented_type
from relay_gym.graph.text.metadata import read_object
from relay_gym.graph.text.scanner import Source, UnsupportedConstruct
from relay_gym.graph.text.syntax import ANY, MAX_NESTING, MAX_OPERATORS, Expression, Type, Variable

MAX_TEXT = 1 << 30
MAX_PROGRAM = 32 << 20
"""Characters before the metadata."""
MAX_STEPS = 2_000_000
"""Operands, results, fields and numbers in attributes, once functions are inlined."""

Weights = Callable[[str, TensorType], Array | None]
"""Gives the data of a parameter, from its name and type."""

_STRING = r'"(?>[^"\\]|\\.)*+"'
_SIZE = re.compile(rf"({_STRING})=(\d{{1,18}})\s*")
_MARKS = re.compile(rf"\s*(parameter\b)?\s*(?:name=({_STRING}))?\s*((?>{_SIZE.pattern})*+)")


class _Uncovered(UnsupportedConstruct, UnsupportedOperation):
    """Text with an operation that its type rule does not cover."""


class Closure(NamedTuple):
    function: syntax.Function
    frame: Frame


Item = Value | list["Item"] | Closure
"""What an expression comes to: a tensor, a tuple or a function."""
Frame = ChainMap[Variable, Item]


def parse(text: str, dims: Mapping[str, int] | None = None) -> Graph:
    """The graph of a Relay program. Each `?` has the size 2, unless `dims={"?": n}`.

    Its arguments become inputs, and its result, with tuples flattened, the outputs. An error
    names a line and a column. It is a `TypeCheckError` if the program is ill-typed, an
    `UnsupportedConstruct` if no graph can hold it, and otherwise a `FormatError`.
    """
    if not isinstance(text, str):
        raise UsageError(f"parse takes Relay text, not {type(text).__name__}; load reads a file")
    return read_graph(text, dims=dims)


def read_graph(
    text: str,
    name: str = "",
    weights: Weights = lambda name, type_: None,
    dims: Mapping[str, int] | None = None,
    max_steps: int | None = None,
) -> Graph:
    """`parse`, for the text of the file `name`."""
    if len(text) > MAX_TEXT or (text.rfind("#[metadata]") + 1 or len(text)) > MAX_PROGRAM:
        raise FormatError(
            f"{name or 'the text'} is past the limit of {MAX_PROGRAM >> 20} MB of program,"
            f" or {MAX_TEXT >> 20} MB with its metadata"
        )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    reader = _Reader(Parser(Source(text, name)), weights, checked_dims(dims, None), max_steps)
    graph = reader.graph()
    checked_dims(dims, graph.dims)
    for notice in reader.notices():
        warnings.warn(notice, Notice, stacklevel=3)
    return graph


class _Reader:
    def __init__(
        self, parser: Parser, weights: Weights, dims: Mapping[str, int], max_steps: int | None
    ) -> None:
        self._main = parser.program()
        self._source, self._functions = parser.source, parser.functions
        self._metadata, self._weights = parser.metadata, weights
        self._has_metadata = parser.metadata is not None
        self._builder, self._dims = GraphBuilder(), dims
        self._sizes: dict[str, int] = {}
        self._globals: Frame = ChainMap()
        self._argument_names: set[str] = set()
        self._constants: dict[int, Value] = {}
        self._guesses: list[tuple[int, int]] = []
        self._calling: set[syntax.Function] = set()
        self._depth = self._steps = 0
        self._max_steps = max_steps or MAX_STEPS

    def graph(self) -> Graph:
        main = self._main
        self._globals.update((variable, self._argument(variable)) for variable in main.arguments)
        pending, outputs = [self._run(main, self._globals)], []
        while pending:
            self._spend(main.at)
            if isinstance(item := pending.pop(), list):
                pending += reversed(item)
            else:
                outputs.append(self._tensor(main.at, item, "a result"))
        return self._builder.build(outputs)

    def notices(self) -> list[str]:
        """What had to be assumed, for want of the metadata."""
        notices = []
        if names := [v.name for v in self._constants.values() if v.kind == "parameter"]:
            notices.append(
                f"{self._source.name or 'the text'} has no values for its constants, so they are"
                f" parameters: {', '.join(names[:3])}{f' ({len(names)} in all)' * (len(names) > 3)}"
            )
        for at, sections in self._guesses[:1]:
            notices.append(
                f"{self._source.place(at)}: the text leaves out how many sections this split has;"
                f" going by the fields that are used, it has {sections}"
            )
        return notices

    def _argument(self, variable: Variable) -> Item:
        """Our printer's comment may mark a parameter, give its real name, and name each `?`."""
        marks = variable.comment and _MARKS.fullmatch(self._source.text, *variable.comment)
        is_parameter, quoted, sizes = marks.groups()[:3] if marks else (None, None, "")
        try:
            name = json.loads(quoted) if quoted else variable.name
            named = [(json.loads(symbol) or "?", int(n)) for symbol, n in _SIZE.findall(sizes)]
        except json.JSONDecodeError as error:
            raise self._source.error(variable.at, f"{error.doc:.60} is no valid string") from None
        stated = variable.stated or commented_type(self._source, variable.comment)
        return self._leaf(variable.at, name, stated, bool(is_parameter), named)

    def _leaf(
        self,
        at: int,
        name: str,
        type_: Type,
        is_parameter: bool,
        named: Sequence[tuple[str, int]] = (),
    ) -> Item:
        self._spend(at, 1 + len(name) // 100)
        if type_ is None:
            raise self._source.error(at, f"%{name:.60} needs a tensor type; InferType gives one")
        if isinstance(type_, list):
            return [self._leaf(at, f"{name}.{i}", t, is_parameter) for i, t in enumerate(type_)]
        if 0 in type_.shape:
            raise self._source.error(at, "an empty tensor is not supported", UnsupportedConstruct)
        if len(type_.shape) > MAX_RANK:
            message = f"%{name:.60} has rank {len(type_.shape)}, and the limit is {MAX_RANK}"
            raise self._source.error(at, message, UnsupportedConstruct)
        self._argument_names.add(name)
        if ANY in type_.shape:
            if is_parameter:
                raise self._source.error(at, "a weight needs a known size", UnsupportedConstruct)
            return self._symbolic(at, name, type_, iter(named))
        data = self._weights(name, type_) if is_parameter else None
        try:
            if is_parameter:
                return self._builder.parameter(name, *type_, data)
            return self._builder.input(name, *type_)
        except Error as error:
            raise self._source.error(at, f"{error!s:.200}", TypeCheckError) from None

    def _symbolic(
        self, at: int, name: str, type_: TensorType, named: Iterator[tuple[str, int]]
    ) -> Value:
        axes = [next(named, ("?", DEFAULT_SIZE)) if n == ANY else ("", n) for n in type_.shape]
        symbols = [symbol for symbol, _ in axes]
        shape = [self._dims.get(symbol, size) if symbol else size for symbol, size in axes]
        self._sizes.update(pair for pair in zip(symbols, shape, strict=True) if pair[0])
        try:
            return self._builder.input(name, shape, type_.dtype, symbols)
        except Error as error:
            raise self._source.error(at, f"{error!s:.200}", TypeCheckError) from None

    def _evaluate(self, expression: Expression, frame: Frame) -> Item:
        self._spend(expression.at)
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self._source.error(expression.at, f"nesting is limited to {MAX_NESTING} levels")
        item = self._meaning(expression, frame)
        self._depth -= 1
        return item

    def _meaning(self, expression: Expression, frame: Frame) -> Item:
        at = expression.at
        match expression:
            case syntax.Use(variable=variable):
                return frame[variable]
            case syntax.Operation(op=op, operands=[_, *_]) if get_operator(op).scalars:
                return self._operate(self._with_numbers(expression), [])
            case syntax.Operation(operands=operands):
                return self._operate(expression, [self._evaluate(o, frame) for o in operands])
            case syntax.Scalar(data=data):
                return self._builder.constant(data)
            case syntax.Meta():
                return self._constant(expression)
            case syntax.Tuple(fields=fields):
                return [self._evaluate(field, frame) for field in fields]
            case syntax.Field(whole=whole, index=index):
                item = self._evaluate(whole, frame)
                if not isinstance(item, list) or index >= len(item):
                    raise self._ill_typed(at, f"{_described(item)} has no field {index}")
                return item[index]
            case syntax.Block(bindings=bindings, result=result):
                for variable in bindings:
                    assert variable.value
                    frame[variable] = self._evaluate(variable.value, frame)
                    self._check(variable.at, frame[variable], variable.stated)
                return self._evaluate(result, frame)
            case syntax.Function():
                return Closure(expression, frame)
            case syntax.Global(name=name):
                if name not in self._functions:
                    raise self._source.error(at, f"{name:.60} is not defined")
                return Closure(self._functions[name], self._globals)
            case syntax.Call(function=function, operands=operands):
                callee = self._evaluate(function, frame)
                return self._call(at, callee, [self._evaluate(o, frame) for o in operands])
        raise AssertionError(expression)

    def _call(self, at: int, callee: Item, operands: list[Item]) -> Item:
        if not isinstance(callee, Closure):
            raise self._ill_typed(at, f"{_described(callee)} cannot be called")
        function, frame = callee.function, callee.frame.new_child()
        if function in self._calling:
            raise self._source.error(at, "recursion is not supported", UnsupportedConstruct)
        if len(operands) != len(function.arguments):
            wanted = len(function.arguments)
            raise self._ill_typed(at, f"the function takes {wanted} operands, not {len(operands)}")
        for variable, operand in zip(function.arguments, operands, strict=True):
            self._check(at, operand, variable.stated)
            frame[variable] = operand
        return self._run(function, frame)

    def _run(self, function: syntax.Function, frame: Frame) -> Item:
        self._calling.add(function)
        result = self._evaluate(function.body, frame)
        self._calling.remove(function)
        self._check(function.at, result, function.returns)
        return result

    def _operate(self, operation: syntax.Operation, items: list[Item]) -> Item:
        at, operator = operation.at, get_operator(operation.op)
        if len(self._builder.nodes) == MAX_OPERATORS:
            raise self._source.error(at, f"a program is limited to {MAX_OPERATORS:,} operators")
        if operator.operands is None:
            if len(items) != 1 or not isinstance(items[0], list):
                raise self._ill_typed(at, f"{operator.name} takes one tuple")
            items = items[0]
        operands = [self._tensor(at, item, f"an operand of {operator.name}") for item in items]
        attrs = self._attributes(operation, operands)
        try:
            results = self._builder.append(
                operator.name, operands, *operator.check(operands, attrs)
            )
        except UnsupportedOperation as error:
            raise self._source.error(at, f"{error!s:.1000}", _Uncovered) from None
        except TypeCheckError as error:
            raise self._ill_typed(at, f"{error!s:.1000}") from None
        self._spend(at, len(operands) + len(results))
        if results and results[0].size >> 63:
            message = "the number of elements in the result is beyond 64 bits"
            raise self._source.error(at, message, UnsupportedConstruct)
        is_tuple = operator.returns_tuple and not operator.bare(self._builder.nodes[-1].attrs)
        return list(results) if is_tuple else results[0]

    def _with_numbers(self, operation: syntax.Operation) -> syntax.Operation:
        """With its constant operands as the attributes that they stand for."""
        at, names = operation.at, get_operator(operation.op).scalars
        if len(operation.operands) != len(names):
            raise self._ill_typed(at, f"{operation.op} takes {len(names)} operands")
        attrs = dict(operation.attrs)
        for name, operand in zip(names, operation.operands, strict=True):
            match operand:
                case syntax.Scalar(data=data):
                    pass
                case syntax.Meta(kind="relay.Constant"):
                    data = self._look_up(operand)
                case _:
                    message = f"{operation.op} is supported only if its {name} is a constant"
                    raise self._source.error(at, message, UnsupportedConstruct)
            if data.shape:
                raise self._ill_typed(at, f"the {name} of {operation.op} must be a scalar")
            attrs[name] = float(data)
        return dataclasses.replace(operation, attrs=attrs)

    def _attributes(self, operation: syntax.Operation, operands: list[Value]) -> dict[str, Any]:
        at = operation.at
        attrs = {name: self._attribute(at, value) for name, value in operation.attrs.items()}
        if operation.op == "split" and operands and _lacks(attrs.get("indices_or_sections")):
            attrs["indices_or_sections"] = self._sections(operation, operands[0], attrs)
        for name, value in attrs.items():
            if _lacks(value):
                raise self._source.error(at, f"{name:.60} is in the metadata, which is left out")
        if operation.packed_attrs:
            packed = self._look_up(operation.packed_attrs)
            attrs |= packed if isinstance(packed, dict) else {}
        return attrs

    def _attribute(self, at: int, value: Any) -> Any:
        """The value with what the metadata holds filled in, if there is any metadata."""
        self._spend(at)
        if isinstance(value, list):
            return [self._attribute(at, item) for item in value]
        if not isinstance(value, syntax.Meta):
            return value
        if value.kind == "relay.Constant":
            raise self._ill_typed(value.at, "an attribute cannot be a tensor")
        return self._look_up(value) if self._has_metadata else value

    def _sections(self, split: syntax.Operation, x: Value, attrs: dict[str, Any]) -> Any:
        """TVM prints them in the metadata. Without it, they follow from the types or the uses."""
        written, axis = attrs["indices_or_sections"], attrs.get("axis") or 0
        parts = split.stated = split.stated or commented_type(self._source, split.comment)
        split.comment = None  # An inlined function may come here many times.
        try:
            if isinstance(parts, list):
                ends = list(itertools.accumulate(part.shape[axis] for part in parts))  # type: ignore[union-attr]
                return ends[:-1] if isinstance(written, list) else len(ends)
            if split.fields_used and not isinstance(written, list):
                counts = range(split.fields_used, split.fields_used + 64)
                sections = next(count for count in counts if x.shape[axis] % count == 0)
                self._guesses.append((split.at, sections))
                return sections
        except (AttributeError, IndexError, TypeError, StopIteration):
            pass
        return written

    def _constant(self, meta: syntax.Meta) -> Value:
        if meta.kind != "relay.Constant":
            raise self._source.error(meta.at, f"{meta} is not supported", UnsupportedConstruct)
        if meta.index not in self._constants:
            self._constants[meta.index] = self._new_constant(meta)
        return self._constants[meta.index]

    def _new_constant(self, meta: syntax.Meta) -> Value:
        if self._has_metadata:
            return self._builder.constant(self._look_up(meta))
        type_ = meta.stated or commented_type(self._source, meta.comment)
        if not isinstance(type_, TensorType):
            advice = "print the module with astext(), or after InferType"
            raise self._source.error(meta.at, f"{meta} has neither values nor a type; {advice}")
        name = f"constant_{meta.index}"
        while name in self._argument_names:
            name += "_"
        return self._tensor(meta.at, self._leaf(meta.at, name, type_, True), "a constant")

    def _look_up(self, meta: syntax.Meta) -> Any:
        if not self._has_metadata:
            raise self._source.error(meta.at, f"{meta} is in the metadata, which is left out")
        try:
            return read_object(self._metadata, meta.kind, meta.index)
        except FormatError as error:
            raise self._source.error(meta.at, f"{meta}: {error}", type(error)) from None

    def _check(self, at: int, item: Item, stated: Type) -> None:
        self._spend(at)
        if isinstance(stated, list) and isinstance(item, list) and len(item) == len(stated):
            for field, type_ in zip(item, stated, strict=True):
                self._check(at, field, type_)
        elif stated is not None and not (isinstance(item, Value) and _fits(item.type, stated)):
            message = f"the text states {_described(stated)}, but it is {_described(item)}"
            raise self._ill_typed(at, message)

    def _tensor(self, at: int, item: Item, role: str) -> Value:
        if not isinstance(item, Value):
            raise self._ill_typed(at, f"{role} must be a tensor, not {_described(item)}")
        return item

    def _spend(self, at: int, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > self._max_steps:
            limit = f"{self._max_steps:,} operands, results and fields"
            raise self._source.error(at, f"with functions inlined, a program is limited to {limit}")

    def _ill_typed(self, at: int, message: str) -> Error:
        if sizes := ", ".join(f"{name}={size}" for name, size in self._sizes.items()):
            message += f" (with {sizes:.200}; --dim or dims= gives other sizes)"
        return self._source.error(at, message, TypeCheckError)


def _fits(found: TensorType, stated: Type) -> bool:
    if not isinstance(stated, TensorType) or len(stated.shape) != len(found.shape):
        return False
    sizes = zip(stated.shape, found.shape, strict=True)
    return stated.dtype == found.dtype and all(wanted in (ANY, size) for wanted, size in sizes)


def _lacks(attribute: Any) -> bool:
    """Whether it still refers to the metadata."""
    items = attribute if isinstance(attribute, list) else [attribute]
    return any(isinstance(item, syntax.Meta) for item in items)


def _described(item: Item | Type) -> str:
    if isinstance(item, list):
        return f"a tuple of {len(item)}"
    if isinstance(item, Closure):
        return "a function"
    return f"{getattr(item, 'type', item)!s:.200}".replace(str(ANY), "?")
