"""Split an x86-64 library into basic blocks, and put each down to a source file.

It needs no symbols. The table for unwinding lists the functions, and the messages of TVM's checks
name their files. The linker keeps the functions of a file together, so a function without a check
is taken to belong with the last one that has any.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from elftools.elf.elffile import ELFFile
from iced_x86 import Decoder, FlowControl, Mnemonic

from relay_gym.graph.ir import Array

_SOURCE = re.compile(rb"\0(?:[\w./+-]*/)?src/([\w./+-]+\.cc)(?=\0)")
_UNWIND_HEADER = bytes.fromhex("011b033b")
"""Version 1, with a sorted table of 4-byte offsets."""
_BUCKET = re.compile(rb"[\x48\x49]\xf7[\x30-\x37\x70-\x77\xb0-\xb7\xf0-\xf7]")
"""An unsigned division of 64 bits, by which a hash table finds a bucket. Little else needs one."""
_LARGEST_GAP = 1_500_000
"""After this many bytes without a check, the code is no longer TVM's, but LLVM's or Z3's."""


class Blocks(NamedTuple):
    addresses: Array
    """Ascending, and relative to where the library is loaded."""
    files: list[tuple[str, int]]
    """Each run of blocks: its file within TVM's `src`, and its length."""
    steady: Array
    """False for those in a function that looks into a hash table, whose keys may be addresses."""


def basic_blocks(library: Path) -> Blocks:
    """The blocks of TVM's own code, without the parts that its compiler set aside as cold."""
    with library.open("rb") as file:
        elf: Any = ELFFile(file)
        text, strings, index, frames = (
            _Section(found["sh_addr"], found.data())
            for found in map(
                elf.get_section_by_name, (".text", ".rodata", ".eh_frame_hdr", ".eh_frame")
            )
        )
    if not index.data.startswith(_UNWIND_HEADER):
        return Blocks(np.zeros(0, "uint32"), [], np.zeros(0, bool))
    starts, entries = np.frombuffer(index.data, "<i4", offset=12).reshape(-1, 2).T + np.int64(
        index.address
    )
    sizes = frames.words(entries - frames.address + 12)
    named = _named_functions(text, strings, starts)
    numbers = np.array(sorted(named), int)
    stretches = np.split(numbers, np.flatnonzero(np.diff(starts[numbers]) > _LARGEST_GAP) + 1)
    own = max(stretches, key=len)
    addresses: list[int] = []
    files: list[tuple[str, int]] = []
    for number in range(own[0], own[-1] + 1) if len(own) else ():
        leaders = _leaders(text, int(starts[number]), int(sizes[number]))
        addresses += leaders
        if not files or named.get(number, files[-1][0]) != files[-1][0]:
            files.append((named[number], 0))
        files[-1] = files[-1][0], files[-1][1] + len(leaders)
    divisions = [text.address + found.start() for found in _BUCKET.finditer(text.data)]
    owners, hashing = (np.searchsorted(starts, each, "right") for each in (addresses, divisions))
    return Blocks(np.array(addresses, "uint32"), files, ~np.isin(owners, hashing))


class _Section(NamedTuple):
    address: int
    data: bytes

    def words(self, offsets: Array) -> Array:
        """The signed 32-bit number at each offset."""
        picked = np.frombuffer(self.data, "u1")[offsets[:, None] + np.arange(4)]
        return picked.view("<i4")[:, 0]


def _named_functions(text: _Section, strings: _Section, starts: Array) -> dict[int, str]:
    """By their numbers, the functions that load the name of a file: `lea REG, [rip + OFFSET]`."""
    names = {
        strings.address + found.start() + 1: found[1].decode()
        for found in _SOURCE.finditer(strings.data)
        if b"3rdparty" not in found[0]
    }
    code = np.frombuffer(text.data, "u1")
    loads = np.flatnonzero(code[:-6] == 0x8D)
    loads = loads[code[loads + 1] & 0xC7 == 0x05]
    targets = text.address + loads + 6 + text.words(loads + 2)
    naming = np.isin(targets, list(names))
    functions = np.searchsorted(starts, text.address + loads[naming], "right") - 1
    return {int(f): names[t] for f, t in zip(functions, targets[naming], strict=True)}


def _leaders(text: _Section, start: int, size: int) -> list[int]:
    """Where a function's blocks begin: at its start, after a jump, and at a jump's target."""
    offset = start - text.address
    leaders, targets, begins = set(), set(), True
    for instruction in Decoder(64, text.data[offset : offset + size], ip=start):
        if begins:
            if instruction.mnemonic == Mnemonic.NOP:  # Padding, which nothing may ever run.
                continue
            leaders.add(instruction.ip)
        if begins := instruction.flow_control in _ENDINGS:
            targets.add(instruction.near_branch_target)
    return sorted(leaders.union(target for target in targets if start <= target < start + size))


_ENDINGS = {
    FlowControl.CONDITIONAL_BRANCH,
    FlowControl.UNCONDITIONAL_BRANCH,
    FlowControl.INDIRECT_BRANCH,
    FlowControl.RETURN,
    FlowControl.EXCEPTION,
}
