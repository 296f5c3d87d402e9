"""Kernels, layouts, schedules and plans as plain values, which need no TVM."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from relay_gym.graph.ir import Array


class Layout(NamedTuple):
    """A tensor stored in blocks: `axis` is cut into pieces of `block`, which become the last axis.

    The axis that counts the pieces goes to position `lead`. NCHW8c is `Layout(1, 8, 1)`, and a
    block of all channels gives NHWC. A last piece that is not full is padded.
    """

    axis: int
    block: int
    lead: int

    def shape(self, plain: Sequence[int]) -> list[int]:
        others = list(plain)
        others.insert(self.lead, math.ceil(others.pop(self.axis) / self.block))
        return [*others, self.block]

    def pack(self, array: Array) -> Array:
        """A copy of `array` in this layout."""
        array = np.moveaxis(array, self.axis, -1)
        padding = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % self.block)]
        pieces = np.pad(array, padding).reshape(*array.shape[:-1], -1, self.block)
        return np.ascontiguousarray(np.moveaxis(pieces, -2, self.lead))


class Loop(NamedTuple):
    """One loop of a kernel's main stage."""

    name: str
    extent: int
    reduces: bool


class Access(NamedTuple):
    """How the main stage reads or writes one tensor. Loops are named by their positions."""

    source: Literal["weight", "tensor", "stage"]
    """A constant, another argument of the kernel, or what an earlier stage made (padding)."""
    size: int
    loops: tuple[int, ...]
    """The loops on which the index depends."""
    whole: tuple[int, ...]
    """The loops that are an index by themselves: the tensor can be repacked along these."""
    contiguous: int | None
    """The loop that steps through memory one element at a time."""
    block: int
    """For how many elements it does so in a blocked layout, or 0 in a plain one."""


class Kernel(NamedTuple):
    """One TIR function of a program, with the layouts of its arguments.

    Its main stage is its largest reduction or, where it has none, its largest loop nest. Calls
    with the same `key` share a schedule and a compiled function.
    """

    key: str
    name: str
    source: str
    """The unscheduled function, in TVM's JSON."""
    layouts: tuple[Layout | None, ...]
    weights: tuple[bool, ...]
    """Which arguments are constants."""
    calls: int
    loops: tuple[Loop, ...]
    reads: tuple[Access, ...]
    write: Access
    padded: bool
    """Whether a stage that feeds the main one tests bounds, and so is more than a copy."""
    stages: int
    itemsize: int
    operations: int
    bytes: int

    @property
    def sizes(self) -> str:
        return " ".join(f"{loop.name}={loop.extent}" for loop in self.loops)

    @property
    def intensity(self) -> float:
        """Arithmetic operations for each byte of the arguments."""
        return self.operations / max(self.bytes, 1)

    @property
    def work(self) -> int:
        """A rough measure of the time of all its calls, in operations."""
        return self.calls * (self.operations + 4 * self.bytes)

    @property
    def reduction(self) -> int:
        """How many terms make one element of the main stage."""
        return math.prod(loop.extent for loop in self.loops if loop.reduces)


class Schedule(NamedTuple):
    """How a kernel's main stage runs. Its other stages take the vector width and the threads.

    The innermost tile has `rows` by `vectors` vectors of `lanes` elements. Around it go the
    reduction loops, and around those the loops over tiles.
    """

    vector_axis: int = 0
    lanes: int = 1
    vectors: int = 1
    pack: str = "nothing"
    """What is repacked along the vector axis: "nothing", "weights" or "everything"."""
    row_axis: int | None = None
    rows: int = 1
    cache_write: bool = False
    """Whether a tile is summed in registers, and then goes straight through the next stage."""
    order: int = 0
    """How many of the other loops over tiles go outside that of the vector axis."""
    padding: str = "separate"
    """Where stages that feed the main one run: "separate", "inline" or in the "outer" loop."""
    depth: int = 1
    """This many steps of the first reduction loop move inside the other reduction loops."""
    unroll: int = 0
    """How many of the innermost reduction loops are unrolled."""
    parallel: bool = False

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


class Plan(NamedTuple):
    """All that was decided about a graph. `Plan()` is TVM's default pipeline."""

    passes: tuple[str, ...] = ()
    layouts: tuple[tuple[str, int], ...] = ()
    """The size of a result's channel blocks, or `CHANNELS_LAST`. They go by the key that its kernel
    has where no image is blocked, or by `ALL_IMAGES`."""
    schedules: tuple[tuple[str, Any], ...] = ()
    """A `Schedule` or a `Tiling`, by the kernel's key. Any other kernel stays at its plainest."""
    uses: frozenset[str] = frozenset()
    """Tiled kernels and their fusions. A back end gets a graph in which these have been made."""
    edges: tuple[tuple[str, str], ...] = ()
    """For each value that had a choice, in turn: its key, and "store", "fuse" or "recompute"."""

    @property
    def channels(self) -> int:
        """The layout of all images between kernels, or 0."""
        return dict(self.layouts).get(ALL_IMAGES, 0)


class Standalone(NamedTuple):
    """A plan with a source of its own, which a `PlanRunner` of Relax takes in place of a plan."""

    source: Any
    plan: Plan


CHANNELS_LAST = -1
ALL_IMAGES = ""


class Machine(NamedTuple):
    """What programs are compiled for and run on."""

    target: str
    """TVM's JSON."""
    threads: int
    vector_bytes: int
    registers: int
    """How many vector registers the CPU has."""
    has_vnni: bool = False

    def lanes(self, kernel: Kernel) -> int:
        """How many of the kernel's elements fill a register, up to 16."""
        return min(self.vector_bytes // kernel.itemsize, 16)
