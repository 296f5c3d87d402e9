"""Rules of thumb for whether to store a value."""

from __future__ import annotations

import math

from relay_gym.compilers.kernels.stages import ELEMENTWISE, OF_FLOATS, Fused, Product, Sweep
from relay_gym.compilers.tuning.tiled.expressions import (
    MATRIX_PRODUCTS,
    group_shapes,
    is_anchor,
    reduces,
)
from relay_gym.compilers.tuning.tiled.frames import overflows_a_set
from relay_gym.compilers.tuning.tiled.fusing import RECOMPUTE, STORE, Edge, Flow, joined
from relay_gym.compilers.tuning.tiled.memory import VIEWS
from relay_gym.compilers.tuning.tiled.profiles import profile_of
from relay_gym.compilers.tuning.tiled.rules import by_rules
from relay_gym.compilers.tuning.tiled.tilings import Cpu
from relay_gym.graph.ir import Node, Value
from relay_gym.graph.operators.quantization import BYTES

_ROWS_PER_THREAD = 24
_LONGEST_SEARCH = 16
_MOST_SCATTERED_PHASES = 2


def choice_by_rules(flow: Flow, edge: Edge, cpu: Cpu) -> str:
    """Compute nothing twice that costs more than reading it, and keep the threads busy."""
    if edge.choice == RECOMPUTE:
        return RECOMPUTE if _is_cheap(flow, edge) else STORE
    (before,), (after,) = edge.before, edge.after
    old, new = before.call.kernel, after.call.kernel
    if _products(new) and new.hands_on and len(new.stages) > len(old.stages):
        if _products(old) and not (is_anchor(edge.node) or reduces(edge.node)):
            whole = joined(before.group, flow.chain(edge.node))  # It would be a left operand.
            if not whole or len(_products(whole.call.kernel)) == len(_products(old)):
                return STORE
            new = whole.call.kernel
        return edge.choice if _hands_on_well(new, cpu) else STORE
    if edge.value.dtype in BYTES and _ends_a_convolution(flow, edge, cpu):
        return STORE  # Putting the channels of bytes first costs less than scattering floats.
    if edge.node.op in MATRIX_PRODUCTS and new.stages[-1].formula.target.view.is_scattered:
        return STORE
    if is_anchor(edge.node) and after.group.result in flow.graph.outputs and _products(new):
        return STORE if _scatters_badly(edge.node, new, cpu) else edge.choice
    is_once = edge.visits <= max(edge.value.size, _terms_behind(flow, edge.value))
    is_number = edge.value.size == 1 and edge.node.op in ELEMENTWISE
    return edge.choice if is_once or is_number else STORE


def _ends_a_convolution(flow: Flow, edge: Edge, cpu: Cpu) -> bool:
    """Whether it lies between an output and a convolution whose vectors are channels."""
    group = edge.before[0].group
    whole = group.result in flow.graph.outputs and joined(group, flow.chain(edge.node))
    if not (whole and (profile := profile_of(whole.call.kernel, 0)).taps):
        return False
    return profile.result_run == 1 and by_rules(profile, cpu).algorithm == "direct"


def _scatters_badly(node: Node, kernel: Fused, cpu: Cpu) -> bool:
    """Whether a product had better leave it to another kernel to put its channels first."""
    algorithm = node.inputs[0].kind == "input" and by_rules(profile_of(kernel, 0), cpu).algorithm
    extent, stride = kernel.stages[-1].formula.target.view.innermost(2)
    sweeps_often = stride > 1 and len(kernel.stages) > _MOST_SCATTERED_PHASES
    return algorithm != "transposed" and (sweeps_often or overflows_a_set(extent, stride))


def _products(kernel: Fused) -> list[Product]:
    return [stage for stage in kernel.stages if isinstance(stage, Product)]


def _is_cheap(flow: Flow, edge: Edge) -> bool:
    """Whether a few light steps make it from one input, as quickly as it would be read."""
    pairs = zip(edge.before, edge.after, strict=True)
    if any(len(old.call.kernel.stages) != len(new.call.kernel.stages) for old, new in pairs):
        return False
    waiting, inputs = [edge.value], set()
    for _ in range(_LONGEST_SEARCH):
        if not (node := flow.graph.producers.get((value := waiting.pop()).id)):
            inputs.add(value)
        elif node.op not in ELEMENTWISE or node.op in (*OF_FLOATS, "divide"):
            return False
        else:
            waiting += [x for x in node.inputs if x.size == value.size and x.kind != "constant"]
        if not waiting:
            return len(inputs) == 1 and edge.visits <= len(edge.after) * edge.value.size
    return False


def _hands_on_well(kernel: Fused, cpu: Cpu) -> bool:
    """Such a kernel cannot use Winograd's method, and its threads can share out only its rows."""
    first, *later = _products(kernel)
    if first.filters and first.right.view.shape[1] >= 9 * 16:
        return False
    if isinstance(kernel.stages[-1], Sweep):
        return True
    batch, rows, _ = first.formula.target.view.shape
    if later and not kernel.is_constant(later[-1].right):
        return batch * rows >= 4 * cpu.threads
    weights = sum(math.prod(stage.right.view.shape) for stage in (first, *later))
    if later and 4 * weights > 1024 * cpu.second_cache:  # Each block of rows reads them all anew.
        return False
    return cpu.threads == 1 or batch * rows >= _ROWS_PER_THREAD * cpu.threads


def _terms_behind(flow: Flow, value: Value) -> int:
    """If it comes from a reduction, element by element: how many terms that has in all."""
    waiting, most = [value], 0
    for _ in range(_LONGEST_SEARCH):
        node: Node | None = flow.graph.producers.get(waiting.pop().id) if waiting else None
        if node and reduces(node):
            most = max(most, math.prod(group_shapes(node)[0]))
        elif node and node.op in (*ELEMENTWISE, *VIEWS):
            waiting += [x for x in node.inputs if x.size == value.size and x.kind == "result"]
    return most
