"""The rules. Each holds over the reals, for all values and with broadcasting.

A rule applies only where its result is well-typed and has the node's type, so a condition says
only what the types do not. Sums and scales match with their operands in either order.

None takes a difference of two computed tensors apart, expands a square, or divides by what the
program does not, since those would cancel or overflow where the program did not.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from relay_gym.core.errors import UsageError
from relay_gym.core.registry import Registry
from relay_gym.graph.rules import moving as m
from relay_gym.graph.rules.costs import FUNCTIONS
from relay_gym.graph.rules.patterns import Pattern, Rule, Table, Way, both_ways, operator, tensor
from relay_gym.graph.rules.terms import AGGREGATE, concatenate, op

RULES: Registry[Rule] = Registry(__name__, "rule")


def register_rule(
    name: str,
    left: Pattern,
    right: Pattern | Callable[..., Any],
    when: Callable[..., Any] | None = None,
) -> None:
    """Declare that `left` equals `right` wherever `when` holds. Nothing checks that it does.

    Between two patterns the rule goes both ways. `right` may also be a function that makes the
    result. The parameters of a function name the variables that it needs.
    """
    if not isinstance(name, str) or not callable(right):
        raise UsageError("a rule needs a name, a pattern, and a pattern or a function")
    rule = both_ways(left, right, when) if isinstance(right, Pattern) else (Way(left, right, when),)
    RULES.register(name, rule)


def current_table() -> Table:
    """The users' rules, and then the built-in ones."""
    return _table(tuple({**RULES.users, **RULES}.items()))


def built_in_table() -> Table:
    return _table(tuple(RULES.built_in.items()))


@functools.lru_cache(maxsize=4)
def _table(rules: tuple[tuple[str, Rule], ...]) -> Table:
    return _Registered(dict(rules))


class _Registered(Table):
    def __reduce__(self) -> tuple[Any, ...]:
        """Rules hold lambdas, so the table pickles by their names."""
        return _by_names, (tuple(self.rules),)


def _by_names(names: tuple[str, ...]) -> Table:
    return _table(tuple((name, RULES.look_up(name)) for name in names))


def equal(name: str, left: Pattern, right: Pattern, when: Callable[..., Any] | None = None) -> None:
    RULES.declare(name, both_ways(left, right, when))


def ways(name: str, *pairs: tuple[Pattern, Pattern | Callable[..., Any]]) -> None:
    """A rule whose ways are written out, since each works out attributes, or since it has one."""
    RULES.declare(name, tuple(Way(*pair) for pair in pairs))


def _pools(kind: str) -> list[str]:
    return [f"nn.{kind}_pool{n}d" for n in (1, 2, 3)]


_SELECTIONS = ("strided_slice", "take", "image.resize2d", "nn.upsampling")
_REDUCTIONS = ("sum", "mean", *_pools("avg"))
_MAXIMA = ("max", *_pools("max"))
_NORMS = ("nn.softmax", "nn.log_softmax", "nn.layer_norm")
_CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
_LINEAR = (*_SELECTIONS, *_REDUCTIONS, AGGREGATE)

a, b, c, d, s = map(tensor, "abcds")
w = tensor("w", fixed=True)
F = operator("F", "nn.relu", "abs", "clip", "square", *FUNCTIONS)
G = operator("G", "nn.relu", "nn.relu6", "clip", "sigmoid", "tanh", "erf")  # These never fall.
B = operator("B", "add", "subtract", "multiply", "divide", "maximum", "minimum")
S = operator("S", *_SELECTIONS, rest=True)  # Each element of the result is one of the operand.
R = operator("R", *_REDUCTIONS, AGGREGATE, rest=True)
L = operator("L", *_LINEAR, rest=True)
K = operator("K", *_LINEAR, *_MAXIMA, "min", *_NORMS, rest=True)  # It works along some axes.
M, N = operator("M", *_MAXIMA), operator("N", "nn.layer_norm")
T, V, X = operator("T", "transpose"), operator("V", "reshape"), operator("X", "broadcast_to")
J, Js = operator("J", "concatenate"), operator("J", "concatenate", rest=True)
C, D = operator("C", *_CONVOLUTIONS), operator("D", *_CONVOLUTIONS)
P, Q = operator("P", "strided_slice"), operator("Q", "strided_slice")
Sum, Mean = operator("R", "sum"), operator("R", "mean")
Aggregate, Reduce = operator("R", AGGREGATE, rest=True), operator("R", *_REDUCTIONS)
View = operator("V", "reshape", "transpose", "strided_slice")
Inner = operator("U", "reshape", "transpose", "strided_slice", "concatenate", rest=True)
relu = op("nn.relu")

# Sums and scales
ways("associate sums", ((a + b) + c, a + (b + c)))  # It is its own way back.
ways("associate scales", ((a * b) * c, a * (b * c)))
equal("distribute a scale", a * (b + c), a * b + a * c, lambda node: node.src[0] is not node.src[1])
equal("distribute a divisor", (a + b) / c, a / c + b / c)
equal("associate a divisor", (a * b) / c, a * (b / c))
ways("factor a scale out of a difference", (a * b - a * c, a * (b - c)))
ways(
    "collect a term",
    (a * b + a, lambda a, b: a * (b + a.like(1))),
    (a + a, lambda a: a * a.like(2)),
)
ways(
    "difference as a sum",
    (a - b, lambda a, b: (a.fixed or b.fixed) and a + b * b.like(-1)),
    (a + b * w, lambda a, b, w: w.is_all(-1) and a - b),
)
ways("divisor as a scale", (a / w, lambda a, w: a * (w.like(1) / w)))
ways(
    "drop a one or a zero",
    (a * w, lambda a, w: w.is_all(1) and a),
    (a + w, lambda a, w: w.is_all(0) and a),
)
equal(
    "scale through relu",
    relu(a * w),
    relu(a) * w,
    lambda w: w.data is not None and w.data.min() >= 0,
)
ways(
    "drop a broadcast",
    (B(X(a), b), lambda B, a, b: B(a, b)),
    (B(a, X(b)), lambda B, a, b: B(a, b)),
    (X(a) @ b, lambda a, b: a @ b),
    (a @ X(b), lambda a, b: a @ b),
)
equal("function before a broadcast", F(X(a)), X(F(a)))

# Matrix products
equal("associate products", (a @ b) @ c, a @ (b @ c))
equal("distribute a left factor", a @ (b + c), a @ b + a @ c)
equal("distribute a right factor", (a + b) @ c, a @ c + b @ c)
ways(
    "factor products out of a difference",
    (a @ b - a @ c, a @ (b - c)),
    (a @ c - b @ c, (a - b) @ c),
)
equal("scale of rows", (a * s) @ b, (a @ b) * s, lambda s: s.flat(-1))
equal("scale of columns", a @ (b * s), (a @ b) * s, lambda s: s.flat(-2))
ways(
    "scale between factors",
    ((a * s) @ b, lambda a, s, b: s.flat(-2) and a @ (b * (s.mT if s.rank else s))),
    (a @ (b * s), lambda a, s, b: s.flat(-1) and (a * (s.mT if s.rank else s)) @ b),
)
equal("divisor of rows", (a / s) @ b, (a @ b) / s, lambda s: s.flat(-1))
equal("divisor of columns", a @ (b / s), (a @ b) / s, lambda s: s.flat(-2))
ways(
    "residual into a weight",
    (
        a @ w + a,
        lambda a, w: w.dim(-1) == w.dim(-2) and a @ (w + m.identity(w.dim(-1), w.type.dtype)),
    ),
    (
        w @ a + a,
        lambda a, w: w.dim(-1) == w.dim(-2) and (w + m.identity(w.dim(-1), w.type.dtype)) @ a,
    ),
)
ways(
    "drop an identity",
    (a @ w, lambda a, w: m.is_identity(w) and a),
    (w @ a, lambda a, w: m.is_identity(w) and a),
)
ways(
    "weighted sum as a product",
    (Sum(a * b), lambda R, a, b: R.axes == (-1,) and b.flat(-2) and a @ b.mT),
    (a @ b, lambda a, b: b.flat(-1) and (a * b.mT).sum(-1)),
)

# Slices, gathers and nearest-neighbour resizing
equal("select before a function", S(F(a)), F(S(a)))
equal("select both operands", S(B(a, b)), B(S(a), S(b)), lambda S, a, b: m.alike(S.axes, a, b))
equal("select the left operand", S(B(a, b)), B(S(a), b), lambda S, b: b.flat(*S.axes))
equal("select the right operand", S(B(a, b)), B(a, S(b)), lambda S, a: a.flat(*S.axes))
equal("select rows of a product", S(a @ b), S(a) @ b, lambda S, b: m.on_rows(S, b))
equal("select columns of a product", S(a @ b), a @ S(b), lambda S, a: m.on_columns(S, a))
equal(
    "select from a batch of products",
    S(a @ b),
    S(a) @ S(b),
    lambda S, a, b: max(S.axes) < -2 and m.alike(S.axes, a, b),
)
equal("select along another axis", S(K(a)), K(S(a)), lambda S, K: m.apart(S, K))

# Sums along axes, means, average pools, and sparse aggregation
equal("reduce each term", R(a + b), R(a) + R(b), lambda R, a, b: m.alike(R.axes, a, b))
ways("reduce a difference once", (R(a) - R(b), lambda R, a, b: m.alike(R.axes, a, b) and R(a - b)))
equal("scale after a reduction", R(a * s), R(a) * s, lambda R, s: s.flat(*R.axes))
equal("divisor after a reduction", R(a / s), R(a) / s, lambda R, s: s.flat(*R.axes))
equal("bias after an average", R(a + s), R(a) + s, lambda R, s: m.averages(R) and s.flat(*R.axes))
ways(
    "bias after a sum",
    (
        R(a + s),
        lambda R, a, s: not m.averages(R) and s.flat(*R.axes) and R(a) + m.of_ones(R, a) * s,
    ),
)
equal("reduce rows of a product", Reduce(a @ b), Reduce(a) @ b, lambda R, b: m.on_rows(R, b))
equal("reduce columns of a product", R(a @ b), a @ R(b), lambda R, a: m.on_columns(R, a))
equal("aggregate before a layer", Aggregate(a @ b), Aggregate(a) @ b, lambda R, b: m.on_rows(R, b))
ways(
    "exchange reductions",
    (R(L(a)), lambda R, L, a: L.op.name not in _SELECTIONS and m.apart(R, L) and L(R(a))),
)
ways(
    "one axis at a time",
    (
        operator("R", "sum", "mean")(a),
        lambda R, a: len(R.axes) > 1 and m.along(R, R.axes[1:])(m.along(R, R.axes[:1])(a)),
    ),
    (
        R(L(a)),
        lambda R, L, a: (
            R.op.name == L.op.name in ("sum", "mean") and m.along(R, [*{*R.axes, *L.axes}])(a)
        ),
    ),
)
ways(
    "mean as a sum", (Mean(a), lambda R, a: a.sum(*R.axes) / a.like(math.prod(map(a.dim, R.axes))))
)
equal("maximum before a rising function", M(G(a)), G(M(a)), lambda M: m.meets_data(M))
equal("bias after a maximum", M(a + s), M(a) + s, lambda M, s: m.meets_data(M) and s.flat(*M.axes))

# Norms
equal("scale into a norm", N(a, b, c) * s, N(a, b * s, c * s), lambda N: m.is_affine(N))
equal("bias into a norm", N(a, b, c) + s, N(a, b, c + s), lambda N: m.is_affine(N))
ways(
    "drop a shift before a norm",
    (operator("K", *_NORMS, rest=True)(a + s), lambda K, a, s: s.flat(*K.axes) and K(a)),
)

# Transposes and reshapes
ways("merge views", (View(Inner(a)), lambda V, U, a: m.collapsed(V(U(a)), U(a))))
equal("transpose before a function", T(F(a)), F(T(a)))
ways(
    "transpose operands",
    (T(B(a, b)), lambda T, B, a, b: B(m.turned(a, m.order_of(T)), m.turned(b, m.order_of(T)))),
    (B(T(a), b), lambda T, B, a, b: T(B(a, m.turned(b, m.undone(T))))),
    (B(a, T(b)), lambda T, B, a, b: T(B(m.turned(a, m.undone(T)), b))),
)
ways(
    "transpose a product",
    (T(a @ b), lambda T, a, b: m.transposed_product(a, b, m.order_of(T))),
    (T(a) @ b, lambda node: (node.src[1].mT @ node.src[0].mT).mT),
    (a @ T(b), lambda node: (node.src[1].mT @ node.src[0].mT).mT),
)
ways(
    "axes through a transpose",
    (K(T(a)), lambda K, T, a: T(m.before(K, m.order_of(T))(a))),
    (T(K(a)), lambda K, T, a: m.before(K, m.undone(T))(T(a))),
)
equal("reshape before a function", V(F(a)), F(V(a)))
ways(
    "reshape operands",
    (V(B(a, b)), lambda B, a, b, node: B(*(m.regrouped(x, node.src[0], node) for x in (a, b)))),
    (B(V(a), b), lambda V, B, a, b, node: V(B(a, m.regrouped(b, node.src[0], a)))),
    (B(a, V(b)), lambda V, B, a, b, node: V(B(m.regrouped(a, node.src[1], b), b))),
)
ways(
    "reshape a product",
    (V(a @ b), lambda a, b, node: m.reshaped_product(a, b, node.dims)),
    (V(a) @ b, lambda a, node: m.product_of_reshaped(a, node)),
)
ways(
    "axes through a reshape",
    (K(V(a)), lambda K, a, node: m.before_reshape(K, a, node)),
    (V(K(a)), lambda K, a, node: m.after_reshape(K, a, node)),
)

# Concatenations
equal("concatenate before a function", J(F(a), F(b)), F(J(a, b)))
equal("concatenate before a scale", J(a * s, b * s), J(a, b) * s, lambda J, s: s.flat(*J.axes))
equal("concatenate before a bias", J(a + s, b + s), J(a, b) + s, lambda J, s: s.flat(*J.axes))
equal("concatenate rows of products", J(a @ c, b @ c), J(a, b) @ c, lambda J, c: m.on_rows(J, c))
equal(
    "concatenate columns of products", J(a @ b, a @ c), a @ J(b, c), lambda J, a: m.on_columns(J, a)
)
ways(
    "product of a concatenation",
    (
        Js(a) @ b,
        lambda J, a, b: (
            J.axes == (-1,) and m.piecewise(lambda x, y: x @ y, [a, *J.rest], -1, b, -2)
        ),
    ),
    (a @ c + b @ d, lambda a, b, c, d: concatenate(-1, a, b) @ concatenate(-2, c, d)),
)
ways(
    "product with a concatenation",
    (
        a @ Js(b),
        lambda J, a, b: (
            J.axes == (-2,) and m.piecewise(lambda x, y: y @ x, [b, *J.rest], -2, a, -1)
        ),
    ),
)
ways(
    "each part by itself",
    (K(Js(a)), lambda K, J, a: m.apart(K, J) and concatenate(*J.axes, *map(K, (a, *J.rest)))),
    (J(K(a), K(b)), lambda K, J, a, b: m.apart(K, J) and K(J(a, b))),
)
ways("sum of a concatenation", (Sum(J(a, b)), lambda R, J, a, b: not m.apart(R, J) and R(a) + R(b)))
ways(
    "transpose parts",
    (T(Js(a)), lambda T, J, a: m.before(J, m.undone(T)).op(*map(T, (a, *J.rest)))),
    (J(T(a), T(b)), lambda T, J, a, b: T(m.before(J, m.order_of(T))(a, b))),
)
ways("rejoin slices", (J(P(a), Q(a)), lambda J, P, Q, a: m.rejoined(a, P, Q, *J.axes)))
ways(
    "merge parallel products",
    (a @ w, lambda a, w, sibling: m.side_by_side(a.__matmul__, [w, sibling], -1, -1)),
)

# Convolutions
equal("distribute a kernel", C(a + b, c), C(a, c) + C(b, c), lambda a, b: a.type == b.type)
equal("add kernels", C(a, b) + C(a, c), C(a, b + c), lambda b, c: b.type == c.type)
ways(
    "scale after a convolution",
    (C(a, b) * s, lambda C, a, b, s: C(a, b * m.per_channel(s, m.channel(C), -b.rank))),
    (C(a, b * s), lambda C, a, b, s: C(a, b) * m.per_channel(s, -a.rank, m.channel(C))),
)
ways(
    "scale before a convolution",
    (C(a * s, b), lambda C, a, b, s: C(a, b * m.per_channel(s, m.channel(C), m.taken_axis(C, b)))),
    (C(a, b * s), lambda C, a, b, s: C(a * m.per_channel(s, m.taken_axis(C, b), m.channel(C)), b)),
)
ways(
    "bias through a convolution",
    (C(a + s, w), lambda C, a, s, w: m.is_inside(C) and C(a, w) + m.convolved_bias(C, s, w)),
)
ways(
    "pad a kernel",
    (C(a, b) + D(a, c), lambda C, D, a, b, c: C != D and D(a, m.padded(C, b, D, c) + c)),
    (C(a, operator("Z", "nn.pad", rest=True)(b)), lambda C, Z, a, b: m.unpadded(C, Z)(a, b)),
)
ways(
    "residual into a kernel",
    (C(a, w) + a, lambda C, a, w: C(a, w + m.copying_kernel(C, a, w))),
    (
        C(a, w) + a * s,
        lambda C, a, w, s: C(
            a, w + m.copying_kernel(C, a, w) * m.per_channel(s, m.channel(C), -w.rank)
        ),
    ),
)
ways("compose convolutions", (C(D(a, b), c), lambda C, D, a, b, c: m.composed(C, c, D, b, a)))
equal(
    "select or pool before a convolution", L(C(a, b)), C(L(a), b), lambda L, C, b: m.passes(L, C, b)
)
ways(
    "select channels of a convolution",
    (
        L(C(a, b)),
        lambda L, C, a, b: (
            m.is_dense(C) and L.axes == (m.channel(C),) and C(a, m.along(L, [-b.rank])(b))
        ),
    ),
    (
        C(a, L(b)),
        lambda L, C, a, b: (
            m.is_dense(C) and L.axes == (-b.rank,) and m.along(L, [m.channel(C)])(C(a, b))
        ),
    ),
)
ways(
    "concatenate kernels",
    (
        J(C(a, b), C(a, c)),
        lambda J, C, a, b, c: (
            m.is_dense(C) and J.axes == (m.channel(C),) and C(a, concatenate(-b.rank, b, c))
        ),
    ),
    (
        C(a, J(b, c)),
        lambda J, C, a, b, c: (
            m.is_dense(C) and J.axes == (-b.rank,) and concatenate(m.channel(C), C(a, b), C(a, c))
        ),
    ),
)
ways(
    "convolution of a concatenation",
    (
        C(Js(a), b),
        lambda J, C, a, b: (
            m.is_dense(C)
            and J.axes == (k := m.channel(C),)
            and m.piecewise(C, [a, *J.rest], k, b, k)
        ),
    ),
    (
        C(a, c) + C(b, d),
        lambda C, a, b, c, d: (
            m.is_dense(C) and C(concatenate(k := m.channel(C), a, b), concatenate(k, c, d))
        ),
    ),
)
ways(
    "merge parallel convolutions",
    (
        C(a, w),
        lambda C, a, w, sibling: (
            m.is_dense(C) and m.side_by_side(lambda k: C(a, k), [w, sibling], -w.rank, m.channel(C))
        ),
    ),
)
