"""The syntax tree of Relay text. Each `at` is an offset into the text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from relay_gym.graph.ir import Array, TensorType

MAX_NESTING = 100
MAX_OPERATORS = 100_000
ANY = -1
"""A `?` in a shape."""

Type = TensorType | list["Type"] | None
"""A tensor, a tuple, or None where the text gives no type or that of a function."""

Comment = tuple[int, int] | None
"""Where the comment after something starts and ends. It is read only if it is needed."""


@dataclass(eq=False, slots=True)
class Expression:
    at: int
    comment: Comment = field(default=None, kw_only=True)
    stated: Type = field(default=None, kw_only=True)
    """The type that a `let` or a function's signature gives it."""
    fields_used: int = field(default=0, kw_only=True)
    """One more than the highest field that the text takes from it."""


@dataclass(eq=False, slots=True)
class Variable:
    """One binding of a name. Without `value` it is an argument."""

    at: int
    name: str
    stated: Type = None
    comment: Comment = None
    value: Expression | None = None


@dataclass(eq=False, slots=True)
class Use(Expression):
    variable: Variable


@dataclass(eq=False, slots=True)
class Global(Expression):
    name: str


@dataclass(eq=False, slots=True)
class Scalar(Expression):
    data: Array


@dataclass(eq=False, slots=True)
class Meta(Expression):
    """`meta[kind][index]`, as an operand or in an attribute."""

    kind: str
    index: int

    def __str__(self) -> str:
        return f"meta[{self.kind:.60}][{self.index}]"


@dataclass(eq=False, slots=True)
class Tuple(Expression):
    fields: list[Expression]


@dataclass(eq=False, slots=True)
class Field(Expression):
    whole: Expression
    index: int


@dataclass(eq=False, slots=True)
class Operation(Expression):
    op: str
    operands: list[Expression]
    attrs: dict[str, Any]
    packed_attrs: Meta | None = None
    """Further attributes, which the metadata holds."""


@dataclass(eq=False, slots=True)
class Call(Expression):
    function: Expression
    operands: list[Expression]


@dataclass(eq=False, slots=True)
class Block(Expression):
    bindings: list[Variable]
    result: Expression


@dataclass(eq=False, slots=True)
class Function(Expression):
    arguments: list[Variable]
    body: Expression
    returns: Type = None


def origin(expression: Expression) -> Expression:
    """What a block or a variable stands for, one binding back."""
    if isinstance(expression, Block):
        expression = expression.result
    if isinstance(expression, Use):
        return expression.variable.value or expression
    return expression
