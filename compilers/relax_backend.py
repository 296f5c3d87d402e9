"""The default back end: Relax, in the official apache-tvm. Users extend it here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import cloudpickle

from relay_gym.compilers.backends import Backend
from relay_gym.graph.errors import UsageError
from relay_gym.graph.ir import Graph


class Pass(NamedTuple):
    """How one of `tvm.relax.transform` is run, so that the program stays one that compiles."""

    arguments: tuple[Any, ...] = ()
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    rewarded: bool = True


_CHANNELS_LAST = {
    "relax.nn.conv1d": ["NWC", "WIO"],
    "relax.nn.conv2d": ["NHWC", "HWIO"],
    "relax.nn.conv3d": ["NDHWC", "DHWIO"],
}

PASSES = {
    "AdjustMatmulOrder": Pass(),
    "CanonicalizeBindings": Pass(),
    "CombineParallelMatmul": Pass(),
    "ConvertLayout": Pass(arguments=(_CHANNELS_LAST,)),
    "DataflowUseInplaceCalls": Pass(),
    "DeadCodeElimination": Pass(),
    "DecomposeOpsForInference": Pass(),
    "EliminateCommonSubexpr": Pass(),
    "ExpandMatmulOfSum": Pass(),
    "FastMathTransform": Pass(),
    "FoldBatchnormToConv2D": Pass(),
    "FoldConstant": Pass(rewarded=False),  # It needs LLVM to compute the constants.
    "FuseOps": Pass(before=("LegalizeOps", "AnnotateTIROpPattern"), after=("FuseTIR",)),
    "FuseTransposeMatmul": Pass(),
    "RemoveRedundantReshape": Pass(),
    "ReorderPermuteDimsAfterConcat": Pass(),
    "ReorderTakeAfterMatmul": Pass(),
    "RewriteDataflowReshape": Pass(before=("LegalizeOps",)),
    # The rest change every graph, or only finish what another pass began.
    "AnnotateTIROpPattern": Pass(rewarded=False),
    "FuseTIR": Pass(rewarded=False),
    "LegalizeOps": Pass(rewarded=False),
    "Normalize": Pass(rewarded=False),
    "OptimizeLayoutTransform": Pass(rewarded=False),
    "ToNonDataflow": Pass(rewarded=False),
    "TopologicalSort": Pass(rewarded=False),
}


class Program(NamedTuple):
    """A graph, with the pickled lowerings and passes that users have registered."""

    graph: Graph
    lowerings: Mapping[str, bytes]
    passes: Mapping[str, bytes]


class RelaxBackend(Backend):
    name = "relax"
    tasks = "relax_tasks"
    user_lowerings: ClassVar[dict[str, bytes]] = {}
    user_passes: ClassVar[dict[str, bytes]] = {}
    """Subclasses share both."""

    @property
    def passes(self) -> tuple[str, ...]:
        return (*PASSES, *self.user_passes)

    @property
    def rewarded_passes(self) -> tuple[str, ...]:
        return tuple(name for name, how in PASSES.items() if how.rewarded)

    def encode(self, graph: Graph) -> Program:
        return Program(without_weights(graph), self.user_lowerings, self.user_passes)


BACKEND = RelaxBackend()


def register_lowering(operator: str, lowering: Callable[..., Any]) -> None:
    """Say how Relax computes a user's operator.

    A worker calls `lowering(op, *operands, **attrs)`, where `op` is `tvm.relax.op`.
    """
    BACKEND.user_lowerings[operator] = _by_value(lowering)


def register_pass(name: str, transform: Callable[[Any], Any]) -> None:
    """Add a pass, which a worker calls with an `IRModule` and which returns one.

    It should import TVM inside its body.
    """
    if name in PASSES:
        raise UsageError(f"the pass {name!r} is TVM's and cannot be replaced")
    BACKEND.user_passes[name] = _by_value(transform)


def without_weights(graph: Graph) -> Graph:
    """The graph without the data of its parameters, which is often most of its size."""
    if all(value.data is None for value in graph.parameters):
        return graph
    values = tuple(v._replace(data=None) if v.kind == "parameter" else v for v in graph.values)
    nodes = tuple(n._replace(inputs=tuple(values[v.id] for v in n.inputs)) for n in graph.nodes)
    return Graph(values, nodes, tuple(values[v.id] for v in graph.outputs))


def _by_value(function: Callable[..., Any]) -> bytes:
    """A worker cannot import the user's module, so the function's own code is sent."""
    module = sys.modules.get(function.__module__)
    if module is None:
        return bytes(cloudpickle.dumps(function))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(module)
