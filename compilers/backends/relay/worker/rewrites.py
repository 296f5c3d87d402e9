"""Spell out the operations that Relay type-checks but has no x86 kernel for."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relay

from relay_gym.compilers.runtime.worker.protocol import Unsupported

_CONVOLUTION = re.compile(r"nn\.conv(\d)d(_transpose)?")


def make_runnable(module: Any) -> Any:
    """A typed module that computes the same. All other operations stay as they are."""
    rewriter, expressions = _Rewriter(), []  # type: ignore[var-annotated]
    relay.analysis.post_order_visit(module["main"], expressions.append)
    for expression in expressions:  # Operands come first, so a visit never recurses far.
        if not isinstance(expression, tvm.ir.Op):
            main = rewriter.visit(expression)
    if not rewriter.changed:
        return module
    return relay.transform.InferType()(tvm.IRModule.from_expr(main))


class _Rewriter(relay.ExprMutator):  # type: ignore[misc]
    changed = False

    def visit_call(self, call: Any) -> Any:
        if (rule := _rule_for(call)) is None:
            return super().visit_call(call)
        self.changed = True
        return rule(call, *map(self.visit, call.args))

    def visit_tuple_getitem(self, field: Any) -> Any:
        whole = field.tuple_value
        if field.index == 1 and isinstance(whole, relay.Call) and whole.op.name == "nn.dropout":
            self.changed = True
            return relay.ones_like(self.visit(whole.args[0]))
        return super().visit_tuple_getitem(field)


def _rule_for(call: Any) -> Callable[..., Any] | None:
    name, attrs = call.op.name, call.attrs
    if name == "nn.dense" and len(call.checked_type.shape) != 2:
        return _dense_on_rows
    if name in ("nn.max_pool2d", "nn.avg_pool2d") and "N" not in attrs.layout:
        return _pool_with_batch
    if match := _CONVOLUTION.fullmatch(name):
        space = "DHW"[-int(match[1]) :]
        layouts = (attrs.data_layout, attrs.kernel_layout, attrs.out_layout or attrs.data_layout)
        if match[2]:
            plain = layouts == (f"NC{space}", f"IO{space}", f"NC{space}")
            runs = plain and max(map(int, attrs.dilation)) == 1
            runs &= attrs.groups == 1 or space != "DHW"
        else:
            runs = layouts == (f"NC{space}", f"OI{space}", f"NC{space}") or (
                layouts == (f"N{space}C", f"{space}IO", f"N{space}C")
                and (attrs.groups == 1 or space != "DHW")
            )
            if name == "nn.conv2d" and attrs.groups == 1:
                runs |= layouts == ("HWCN", "HWIO", "HWCN")
            elif name == "nn.conv2d" and layouts == ("NHWC", "HWOI", "NHWC"):
                runs = _shape(call.args[0])[3] == _shape(call.args[1])[2] == attrs.groups
        return None if runs else _plain_convolution
    return None


def _dense_on_rows(call: Any, x: Any, weight: Any) -> Any:
    rows = relay.reshape(x, (-1, _shape(call.args[0])[-1]))
    return relay.reshape(relay.Call(call.op, [rows, weight], call.attrs), _shape(call))


def _pool_with_batch(call: Any, x: Any) -> Any:
    pooled = _like(call, [relay.expand_dims(x, 0)], layout=f"N{call.attrs.layout}", out_layout="")
    return relay.squeeze(pooled, [0])


def _plain_convolution(call: Any, x: Any, weight: Any) -> Any:
    """With channels first. A transposed one also gets its weight dilated and its groups apart."""
    attrs, transposed = call.attrs, call.op.name.endswith("transpose")
    space = "DHW"[2 - len(attrs.data_layout) :]
    data, kernel = f"NC{space}", f"IO{space}" if transposed else f"OI{space}"
    x, weight = _relaid(x, attrs.data_layout, data), _relaid(weight, attrs.kernel_layout, kernel)
    changes = {"data_layout": data, "kernel_layout": kernel, "out_layout": ""}
    if transposed:
        dilation, groups = [int(step) for step in attrs.dilation], int(attrs.groups)
        sizes = [(int(size) - 1) * step + 1 for size, step in zip(attrs.kernel_size, dilation)]  # noqa: B905
        weight = relay.nn.dilate(weight, [1, 1, *dilation])
        one_group = {"groups": 1, "channels": int(attrs.channels) // groups}
        undilated = {"dilation": [1] * len(space), "kernel_size": sizes}
        xs, weights = relay.split(x, groups, axis=1), relay.split(weight, groups, axis=0)
        parts = [
            _like(call, [xs[group], weights[group]], **changes, **one_group, **undilated)
            for group in range(groups)
        ]
        result = relay.concatenate(parts, axis=1)
    else:
        result = _like(call, [x, weight], **changes)
    return _relaid(result, data, attrs.out_layout or attrs.data_layout)


def _like(call: Any, operands: list[Any], **changes: Any) -> Any:
    """The same operator on other operands, with some attributes changed."""
    attrs = {str(name): call.attrs[name] for name in call.attrs.keys()}  # noqa: SIM118
    return getattr(relay.nn, call.op.name.removeprefix("nn."))(*operands, **(attrs | changes))


def _relaid(tensor: Any, source: str, target: str) -> Any:
    axes = [source.index(letter) for letter in target]
    return tensor if source == target else relay.transpose(tensor, axes)


def _shape(expression: Any) -> list[int]:
    if relay.ty.is_dynamic(expression.checked_type):
        raise Unsupported("spelling the operation out would bake an unknown size in")
    return [int(dim) for dim in expression.checked_type.shape]
