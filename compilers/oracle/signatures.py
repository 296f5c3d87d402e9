"""Short names for the kinds of faults, which stay the same from one program to the next."""

from __future__ import annotations

import re

from relay_gym.compilers.runtime.tasks import Outcome, Verdict

_PARTICULARS = {
    r"Check failed: .*?( \(.* vs\. .*\)| is false) ?: (?=\S)": "",  # The words say more.
    r"(?<=\w{3})\.\s.*": "",  # Later sentences quote the program.
    r"\b[RT]\.[\w.]+\(.*": "...",
    r"\[[^]]*\]|\([-\d, ]+\)": "[]",
    r"\b(b?float|u?int)\d+\b|\bbool\b": "DTYPE",
    r"(?<=[a-z])[123]d": "",
    r"%?\b\w*\d[\w.]*|\b(lv|gv|alloc)\b": "N",
    r"-N": "N",
    r"\s+": " ",
}
_FRAME = re.compile(r'File "([^"]*)", line \d+, in (.*)')
_LINE = re.compile(r'File "([^"]*/[^"]*)", line (\d+), in ')
_PLUMBING = re.compile(r"tvm.ffi|::ffi|segfault|backtrace|LogFatal", re.IGNORECASE)


def symptom_of(outcome: Outcome) -> str:
    """What a failure says, the operator that it quotes, and where it arose."""
    quoted = re.search(r"^R\.([\w.]+)\(", outcome.message, re.MULTILINE)
    details = filter(None, [quoted and family(quoted[1]), _origin(outcome)])
    return without_particulars(outcome.message) + "".join(f" [{detail}]" for detail in details)


def without_particulars(message: str) -> str:
    """The start of a message, without the numbers, names and types of the program."""
    first, *rest = message.strip().splitlines() or [""]
    if first.rstrip().endswith(":") and rest:
        first += f" {rest[0]}"
    for pattern, replacement in _PARTICULARS.items():
        first = re.sub(pattern, replacement, first[:1000])
    return first.removeprefix("InternalError: ").strip(" .:")[:200]


def family(op: str) -> str:
    """One name for the operators that differ only in their number of spatial axes."""
    return re.sub(r"[123]d", "", op)


def place_of(outcome: Outcome) -> str:
    """The line of TVM's that raised an error, as in "fuse_ops.cc:123", or "" for a crash."""
    frames = _LINE.findall(outcome.log) if outcome.verdict is not Verdict.CRASH else []
    found = [f"{path}:{line}" for path, line in frames if not _PLUMBING.search(path)]
    if not found or "/ir/transform.py:" in found[-1]:  # That is where every pass is called.
        return ""
    return found[-1].rpartition("/")[2]


def _origin(outcome: Outcome) -> str:
    """The source file that raised an error, or the function of TVM's that crashed."""
    frames = _FRAME.findall(outcome.log)
    if outcome.verdict is not Verdict.CRASH:
        files = [path for path, _ in frames if "/" in path and not _PLUMBING.search(path)]
        return files[-1].rpartition("/")[2] if files else ""
    for _, function in frames:  # A crash prints its innermost frame first.
        name = re.search(r"(tvm|llvm)::[\w:]+", function)
        if name and not _PLUMBING.search(name[0]):
            return name[0]
    return ""
