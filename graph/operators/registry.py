"""The declaration of an operator, and the registry that holds them all."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relay_gym.core.errors import TypeCheckError, UnsupportedOperation, UsageError, unknown
from relay_gym.core.registry import Registry
from relay_gym.graph.choices import Call, Choices, Scope, axis_of
from relay_gym.graph.ir import DTYPES, Attrs, Node, TensorType, Value
from relay_gym.graph.operators.attributes import REQUIRED, Attribute, Int, Text
from relay_gym.graph.operators.numerics import UNDECLARED, Effort, Numerics
from relay_gym.graph.operators.sets import OPSETS

MAX_RANK = 32


def same_type(x: Value, *others: Value, **attrs: Any) -> TensorType:
    """The type rule of an operator whose result is like its first operand."""
    return TensorType(x.shape, x.dtype)


def no_choices(scope: Scope, x: Value) -> Choices[Call]:
    """The choices of an operator with one operand and only default attributes."""
    yield from ()
    return [x], {}


def choose_axis(scope: Scope, x: Value) -> Choices[Call]:
    """The choices of an operator with one operand and an axis."""
    return [x], {"axis": (yield axis_of(x))}


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator under Relay's name and attributes.

    `infer` and `reference` take the operands by position and the attributes by keyword. They
    return one result, or a list if `returns_tuple`.
    """

    name: str
    reference: Callable[..., Any]
    """The result in NumPy. Floats arrive as float64."""
    infer: Callable[..., Any] = same_type
    """The type rule, for any size. It refuses through `require` and `support`."""
    choices: Callable[[Scope, Value], Choices[Call]] | None = no_choices
    """Completes an operation around any main operand. None: the operator is never generated."""
    attrs: Mapping[str, Attribute] = field(default_factory=dict)
    operands: int | None = 1
    """None: any number, which Relay passes as one tuple. With 0, `choices` still gets a value of
    the graph, from which it may take a shape and a dtype."""
    main: int = 0
    """Which operand `dtypes` and `ranks` describe. It is the first to be chosen."""
    dtypes: Sequence[str] = DTYPES
    ranks: range = range(MAX_RANK + 1)
    generated_for: Callable[[int, str], bool] = lambda rank, dtype: True
    """Narrows the rank and dtype of the main operand in generated graphs."""
    mixes_dtypes: bool = False
    """Whether the operands may differ in dtype."""
    implied: Callable[..., Mapping[str, Any]] | None = None
    """The attributes that follow from the operands. They are filled in, or checked if given."""
    returns_tuple: bool = False
    by_products: bool = False
    """Whether the results after the first matter only in training. Generators leave them."""
    positive: Sequence[int] = ()
    """The operands that should be positive, for whoever makes up data."""
    reference_takes_dtype: bool = False
    """Whether `reference` also gets the main operand's declared type, as `dtype`."""
    configurations: int = 1024
    """The nominal number of configurations, by which vertex diversity is divided."""
    adds_axis: bool = False
    """Whether its result always has one axis more than the main operand."""
    bare: Callable[[Attrs], bool] = lambda attrs: False
    """Whether with these attributes Relay returns the only result, and no tuple of one."""
    any_rank_in_relay: bool = False
    """Whether other ranks are our gap, and no type error."""
    numerics: Numerics = UNDECLARED
    """How it rounds, and where its steps and poles are."""
    effort: Callable[[Node], Effort] = lambda node: Effort()
    """Needed if its memory or its time can far exceed the size of its tensors."""
    relay_attrs: str = ""
    """The class of its attributes in Relay, if Relay's parser cannot tell that by itself."""
    printed: Sequence[str] = ()
    """The attributes whose default Relay's parser lacks."""
    scalars: Sequence[str] = ()
    """The attributes that Relay writes as constants of the result's dtype, and as operands too."""

    def check(
        self, operands: Sequence[Value], given: Mapping[str, Any]
    ) -> tuple[Attrs, list[TensorType]]:
        """The complete attributes and the result types, or a `TypeCheckError`."""
        try:
            attrs = self.complete(given)
            self._check_operands(operands, attrs)
            types = self.infer(*operands, **attrs)
            if self.implied is not None:
                # Relay does not compare the weight of a grouped convolution with its attributes.
                refuse = support if attrs.get("groups", 1) > 1 else require
                for name, value in self.implied(*operands, **attrs).items():
                    refuse(attrs[name] in (None, value), f"{name} must be {value}")
                    attrs[name] = value
            types = list(types) if self.returns_tuple else [types]
            for name in self.scalars:
                attrs[name] = float(np.array(attrs[name], types[0].dtype))
            for shape, _ in types:
                if len(shape) > MAX_RANK or (shape and min(shape) < 1):
                    raise UnsupportedOperation(f"the result would have the shape {shape}")
        except TypeCheckError as error:
            shown = ", ".join(str(value.type) for value in operands[:8])
            raise type(error)(f"{self.name}({shown}): {error}") from None
        return Attrs(attrs), types

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute in its one form, with defaults for those not given."""
        if not given.keys() <= self.attrs.keys():
            stray = next(name for name in given if name not in self.attrs)
            raise TypeCheckError(str(unknown("attribute", stray, self.attrs or ["none"])))
        attrs = {}
        for name, kind in self.attrs.items():
            if (value := given.get(name)) is not None:
                try:
                    attrs[name] = kind.convert(value)
                except (ValueError, OverflowError) as error:
                    refusal = type(error) if isinstance(error, TypeCheckError) else TypeCheckError
                    raise refusal(f"{name} must be {error}, not {value!r:.80}") from None
            elif kind.default is REQUIRED:
                refuse = support if type(kind) in (Int, Text) else require  # Relay makes one up.
                refuse(False, f"the attribute {name} is required")
            else:
                attrs[name] = kind.default
        return attrs

    def generates(self, rank: int, dtype: str, most_rank: int = MAX_RANK) -> bool:
        """Whether `choices` can start from a main operand of this rank and dtype."""
        fits = rank in self.ranks and rank + self.adds_axis <= most_rank
        return fits and dtype in self.dtypes and self.generated_for(rank, dtype)

    def _check_operands(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> None:
        if self.operands is None:
            require(operands, "it takes one or more operands")
        elif self.operands != len(operands):
            raise TypeCheckError(f"it takes {self.operands or 'no'} operands")
        if not operands:
            return
        _, shape, dtype, *_ = operands[self.main]
        if not self.mixes_dtypes and any(value.dtype != dtype for value in operands):
            raise TypeCheckError("the operands must have one dtype")
        if dtype not in self.dtypes:  # Relay's type rules seldom look at it.
            raise UnsupportedOperation(f"it takes {', '.join(self.dtypes)}, not {dtype}")
        if len(shape) not in self.ranks:
            least, most = self.ranks[0], self.ranks[-1]
            wanted = {least: f"{least}", MAX_RANK: f"{least} or more"}.get(
                most, f"{least} to {most}"
            )
            # Relay reads the rank from a layout, which may have blocks, as in NCHW4c.
            in_layout = "layout" in attrs or not attrs.get("data_layout", "N").isalpha()
            refuse = support if in_layout or self.any_rank_in_relay else require
            refuse(False, f"it takes a tensor of rank {wanted}")

    def __reduce__(self) -> tuple[Callable[[str], Operator], tuple[str]]:
        return get_operator, (self.name,)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"


def require(condition: object, reason: str) -> None:
    """In a type rule: refuse the operation, as Relay does, unless `condition` holds."""
    if not condition:
        raise TypeCheckError(reason)


def support(condition: object, reason: str) -> None:
    """In a type rule: `require`, for what Relay lets pass. `check` then says `unsupported`."""
    if not condition:
        raise UnsupportedOperation(reason)


def normal_axis(axis: int, rank: int) -> int:
    """In a type rule: `axis` counted from the front."""
    if not -rank <= axis < rank:
        raise TypeCheckError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def same_type_along(x: Value, axis: int) -> TensorType:
    """The type rule of an operator that works along an axis, and keeps the type."""
    normal_axis(axis, len(x.shape))
    return same_type(x)


def support_axis(axis: int, rank: int) -> None:
    """In a type rule: check an axis that Relay does not look at."""
    support(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")


def normal_axes(axes: Iterable[int], rank: int) -> list[int]:
    """In a type rule: distinct axes, each counted from the front."""
    normal = [normal_axis(axis, rank) for axis in axes]
    support(len(set(normal)) == len(normal), "an axis is named twice")
    return normal


def at_least(rank: int) -> range:
    """For `Operator.ranks`."""
    return range(rank, MAX_RANK + 1)


def exactly(rank: int) -> range:
    """For `Operator.ranks`."""
    return range(rank, rank + 1)


OPERATORS: Registry[Operator] = Registry(
    "relay_gym.graph.operators",
    "operator",
    copier=lambda operator: functools.partial(Operator, **vars(operator)),
)


def register_operator(operator: Operator) -> Operator:
    """Make an operator known to the builder, the parser, the reference and the generators."""
    OPERATORS.register(operator.name, operator)
    return operator


def declare(name: str, reference: Callable[..., Any], **details: Any) -> None:
    """Add a built-in operator."""
    OPERATORS.declare(name, Operator(name, reference, **{"numerics": Numerics(), **details}))


def get_operator(name: str) -> Operator:
    return OPERATORS.look_up(name)


def get_opset(opset: str | Iterable[str | Operator]) -> tuple[Operator, ...]:
    """The operators of a set's name, or of several set and operator names.

    `"common"`, `["common", "nn.matmul"]` and `"common,nn.matmul"` all work. `"all"` names the
    set, so the operator of that name is given as itself.
    """
    names: list[str] = []
    for name in [part.strip() for part in opset.split(",")] if isinstance(opset, str) else opset:
        if isinstance(name, Operator):
            names.append(name.name)
        elif name in OPSETS:
            names += OPSETS[name]
        elif name in OPERATORS and OPERATORS[name].choices is not None:
            names.append(name)
        else:
            generated = [op.name for op in OPERATORS.values() if op.choices is not None]
            raise unknown("operator set or operator", name, [*OPSETS, *generated])
    if not names:
        raise UsageError(f"an operator set cannot be empty. Valid: {', '.join(OPSETS)}")
    return tuple(OPERATORS[name] for name in dict.fromkeys(names))
