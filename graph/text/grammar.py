"""Parse tokens into a syntax tree, by recursive descent. Names are resolved on the way."""

from __future__ import annotations

import json
import re
from collections import ChainMap
from typing import Any

import numpy as np

from relay_gym.core.errors import Error, TypeCheckError, unknown
from relay_gym.graph.ir import DTYPES, TensorType
from relay_gym.graph.operators import OPERATORS
from relay_gym.graph.text import syntax
from relay_gym.graph.text.scanner import Scanner, Source, Token, UnsupportedConstruct
from relay_gym.graph.text.syntax import (
    MAX_NESTING,
    MAX_OPERATORS,
    Expression,
    Type,
    Variable,
    origin,
)

_INFIX = {  # The operator, and how tightly it binds.
    "==": ("equal", 1),
    "!=": ("not_equal", 1),
    "<": ("less", 2),
    "<=": ("less_equal", 2),
    ">": ("greater", 2),
    ">=": ("greater_equal", 2),
    "+": ("add", 3),
    "-": ("subtract", 3),
    "*": ("multiply", 4),
    "/": ("divide", 4),
}
_REFUSED = {
    **dict.fromkeys(("if", "match"), "control flow"),
    **dict.fromkeys(("ref", "ref_read", "ref_write"), "a mutable reference"),
}
_WORDS = {"True": True, "False": False, "None": None, "nullptr": None}
_NUMBER = re.compile(r"(inf|nan|[^fi]+)([fi]?)(\d*)")
_ELEMENT_TYPE = re.compile(r"(u?int|b?float|bool|e\dm\d)\w*")


class Parser(Scanner):
    def __init__(self, source: Source, start: int = 0, end: int | None = None) -> None:
        super().__init__(source, start, end)
        self.functions: dict[str, syntax.Function] = {}
        self._free: list[Variable] = []
        self._scope: ChainMap[str, Variable] = ChainMap()
        self._depth = self._operators = 0

    def program(self) -> syntax.Function:
        """The main function of a module, a lone function, or an expression as a function."""
        at, main = self.token.at, None
        while self.token.kind != "end":
            if self.accept("type"):  # Importers print the prelude's types, used or not.
                self.skip_to("{")
                self.take()
                self.skip_to("}")
                self.take()
            elif self.accept("def"):
                name = self.expect_kind("function", "a name such as @main")
                if name.text in self.functions:
                    raise self.source.error(name.at, f"{name.text:.60} is defined twice")
                self.functions[name.text] = self._function(name.at)
            elif main is None and "@main" not in self.functions:
                main = self._block()
            else:
                raise self.unexpected("'def' or the end of the text")
        if len(self.functions) == 1 and main is None:
            (main,) = self.functions.values()
        main = self.functions.get("@main", main)
        if main is None:
            raise self.source.error(at, "there is no function @main")
        if not isinstance(main, syntax.Function):
            main = syntax.Function(at, [], main)
        main.arguments += self._free
        return main

    def type(self) -> Type:
        self._descend()
        token = self.token
        result: Type = None
        if self.accept("("):
            result = [self.type() for _ in self.items(")")]
        elif self.accept("fn"):
            self.type()
            self.expect("->")
            self.type()
        elif self.accept("Tensor"):
            self.expect("[")
            self.expect("(")
            shape = tuple([self._dimension() for _ in self.items(")")])
            self.expect(",")
            result = TensorType(shape, self._dtype())
            self.expect("]")
        elif token.kind == "word" and not _ELEMENT_TYPE.fullmatch(token.text):
            raise self._refusal(token, f"the type {token.text!r:.60}")
        else:
            result = TensorType((), self._dtype())
        self._depth -= 1
        return result

    def _dtype(self) -> str:
        token = self.expect_kind("word", "a type")
        if token.text not in DTYPES:
            message = str(unknown("dtype", token.text[:60], DTYPES))
            raise self.source.error(token.at, message, UnsupportedConstruct)
        return token.text

    def _dimension(self) -> int:
        if self.accept("?"):
            return syntax.ANY
        if self.token.kind == "word":
            raise self._refusal(self.token, f"a dynamic shape ({self.token.text:.60})")
        return self._whole_number("a dimension")

    def _function(self, at: int) -> syntax.Function:
        self._scope = self._scope.new_child()
        self.expect("(")
        arguments = []
        for _ in self.items(")"):
            if self.token.kind == "word" and self.following.text == "=":  # Such as Primitive=1.
                self.skip_to(",", ")")
            else:
                arguments.append(self._bind(self._variable()))
        returns = self.type() if self.accept("->") else None
        self.expect("{")
        body = self._block()
        self.expect("}")
        self._scope = self._scope.parents
        origin(body).stated = returns or origin(body).stated
        return syntax.Function(at, arguments, body, returns)

    def _variable(self) -> Variable:
        token = self.expect_kind("variable", "a name such as %x")
        if self.accept("{"):  # Its virtual device.
            self.skip_to("}")
            self.take()
        stated = self.type() if self.accept(":") else None
        return Variable(token.at, token.text[1:], stated, self.token.comment_before)

    def _bind(self, variable: Variable) -> Variable:
        self._scope[variable.name] = variable
        return variable

    def _block(self) -> Expression:
        """Bindings and then a result. A chain of `let` is a list, so its length costs no depth."""
        at, outer = self.token.at, self._scope
        bindings: list[Variable] = []
        while True:
            if self.accept("free_var"):
                self._free.append(variable := self._variable())
                self._scope.maps[-1][variable.name] = variable
                self.accept(";")
            elif self.accept("let") or (self.token.kind, self.following.text) == ("variable", "="):
                if not bindings:
                    self._scope = outer.new_child()
                variable = self._variable()
                self.expect("=")
                variable.value = self._expression()
                variable.value.stated = variable.stated
                self.expect(";")
                bindings.append(self._bind(variable))
            else:
                result = self._expression()
                self._scope = outer
                return syntax.Block(at, bindings, result) if bindings else result

    def _expression(self, tightness: int = 0) -> Expression:
        self._descend()
        left = self._primary()
        while True:
            token = self.token
            left.comment = left.comment or token.comment_before
            if token.kind == "field":
                left = self._field(token.at, left, self.take().text[1:])
            elif self.accept("("):
                left = syntax.Call(left.at, left, [self._block() for _ in self.items(")")])
            elif token.text in _INFIX and _INFIX[token.text][1] > tightness:
                op, tighter = _INFIX[self._take_operator().text]
                left = syntax.Operation(token.at, op, [left, self._expression(tighter)], {})
            elif token.text == ":=":
                raise self._refusal(token, "a mutable reference (:=)")
            else:
                self._depth -= 1
                return left

    def _primary(self) -> Expression:
        token = self.token
        if token.kind == "variable":
            return self._use(self.take())
        if token.kind == "function":
            return syntax.Global(token.at, self.take().text)
        if token.kind == "number" or token.text == "-":
            return self._scalar()
        if token.text in ("True", "False"):
            return syntax.Scalar(token.at, np.array(self.take().text == "True"))
        if token.text in _REFUSED:
            raise self._refusal(token, f"{_REFUSED[token.text]} ({token.text})")
        if token.text == "meta":
            return self._meta()
        if self.accept("fn"):
            return self._function(token.at)
        if self.accept("("):
            return self._parenthesized(token.at)
        if token.kind == "word" and self.following.text == "(":
            return self._operation()
        raise self.unexpected("an expression")

    def _parenthesized(self, at: int) -> Expression:
        fields = []
        for _ in self.items(")"):
            fields.append(self._block())
            if len(fields) == 1 and self.accept(")"):
                return fields[0]
        return syntax.Tuple(at, fields)

    def _use(self, token: Token) -> Expression:
        """`%a.1` is the variable of that name if there is one, and otherwise a field of `%a`."""
        name = token.text[1:]
        indices: list[str] = []
        while (variable := self._scope.get(name)) is None:
            name, _, index = name.rpartition(".")
            if not name or not index.isdecimal() or len(indices) == MAX_NESTING:
                raise self.source.error(token.at, f"{token.text:.60} is not defined")
            indices.append(index)
        used: Expression = syntax.Use(token.at, variable)
        for index in reversed(indices):
            used = self._field(token.at, used, index)
        return used

    def _field(self, at: int, whole: Expression, digits: str) -> Expression:
        index = self._integer(at, digits)
        origin(whole).fields_used = max(origin(whole).fields_used, index + 1)
        return syntax.Field(at, whole, index)

    def _operation(self) -> Expression:
        name = self._take_operator()
        if name.text.startswith("dyn."):
            raise self._refusal(name, f"a dynamic shape ({name.text:.60})")
        if name.text not in OPERATORS:
            message = str(unknown("operator", name.text[:60], sorted(OPERATORS)))
            raise self.source.error(name.at, message, UnsupportedConstruct)
        self.expect("(")
        operands, attrs = [], {}
        for _ in self.items(")"):
            if self.token.kind == "word" and self.following.text == "=":
                key = self.take()
                if key.text in attrs:
                    raise self.source.error(key.at, f"the attribute {key.text:.60} is given twice")
                self.take()
                attrs[key.text] = self._attribute()
            else:
                operands.append(self._block())
        attrs.pop("attrs_type_key", None)
        last = operands[-1] if operands else None
        if isinstance(last, syntax.Meta) and last.kind.startswith("relay.attrs."):
            return syntax.Operation(name.at, name.text, operands[:-1], attrs, last)
        return syntax.Operation(name.at, name.text, operands, attrs)

    def _attribute(self) -> Any:
        token = self.token
        if token.text in ("[", "("):
            self._descend()
            items = [self._attribute() for _ in self.items("]" if self.take().text == "[" else ")")]
            self._depth -= 1
            return items
        if token.text in _WORDS:
            return _WORDS[self.take().text]
        if token.text == "meta":
            return self._meta()
        if token.text == "?":
            raise self._refusal(token, "a dynamic shape (?)")
        if token.kind != "string":
            return self._number("the value of an attribute")[0]
        try:
            return json.loads(self.take().text)
        except ValueError:
            raise self.source.error(token.at, f"{token.text:.60} is no valid string") from None

    def _meta(self) -> syntax.Meta:
        at = self.take().at
        self.expect("[")
        kind = self.expect_kind("word", "a class such as relay.Constant").text
        self.expect("]")
        self.expect("[")
        index = self._whole_number("an index")
        self.expect("]")
        return syntax.Meta(at, kind, index)

    def _scalar(self) -> Expression:
        at = self.token.at
        number, dtype = self._number("a number")
        try:
            with np.errstate(over="raise"):
                return syntax.Scalar(at, np.array(number, dtype))
        except ArithmeticError:
            raise self.source.error(at, f"{number} does not fit {dtype}", TypeCheckError) from None

    def _whole_number(self, what: str) -> int:
        at = self.token.at
        number, _ = self._number(what)
        if not isinstance(number, int) or number < 0:
            raise self.source.error(at, f"{what} cannot be {number}")
        return number

    def _number(self, what: str) -> tuple[int | float, str]:
        """A number, and the dtype that its suffix gives it."""
        sign = -1 if self.accept("-") else 1
        token = self.expect_kind("number", what)
        digits, letter, bits = _NUMBER.findall(token.text)[0]
        if letter == "i" or (not letter and digits.isdecimal()):
            number: int | float = sign * self._integer(token.at, digits)
            dtype = f"int{bits or (32 if -(2**31) <= number < 2**31 else 64)}"
        else:
            number, dtype = sign * float(digits), f"float{bits or 32}"
        if dtype not in DTYPES:
            raise self.source.error(token.at, f"there is no dtype {dtype:.60}")
        return number, dtype

    def _integer(self, at: int, digits: str) -> int:
        if len(digits) > 20 or not digits.isdecimal():
            raise self.source.error(at, f"{digits:.60} is not an integer of at most 64 bits")
        return int(digits)

    def _take_operator(self) -> Token:
        """Count it now, so that a text far past the limit is not read to its end."""
        self._operators += 1
        if self._operators > MAX_OPERATORS:
            message = f"a program is limited to {MAX_OPERATORS:,} operators"
            raise self.source.error(self.token.at, message)
        return self.take()

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.source.error(self.token.at, f"nesting is limited to {MAX_NESTING} levels")

    def _refusal(self, token: Token, construct: str) -> Error:
        return self.source.error(token.at, f"{construct} is not supported", UnsupportedConstruct)


def commented_type(source: Source, comment: syntax.Comment) -> Type:
    """The type in a comment such as `/* ty=float32 span=... */`."""
    match = comment and re.compile(r"\s*ty=").match(source.text, *comment)
    return Parser(source, match.end(), comment[1]).type() if comment and match else None
