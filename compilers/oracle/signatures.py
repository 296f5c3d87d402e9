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
_CORRUPTION = re.compile(r"ended with SIG(SEGV|BUS|ABRT)\b.*")
_FRAME = re.compile(r'File "([^"]*/[^"]*)", line (\d+), in ')
_PLUMBING = re.compile(r"tvm.ffi|::ffi|segfault|backtrace|LogFatal", re.IGNORECASE)


def symptom_of(outcome: Outcome) -> str:
    """What a failure says, the operator that it quotes, and the file that raised it."""
    quoted = re.search(r"^R\.([\w.]+)\(", outcome.message, re.MULTILINE)
    file = _raised_at(outcome).rpartition("/")[2].partition(":")[0]
    details = filter(None, [quoted and family(quoted[1]), file])
    symptom = without_particulars(outcome.message) + "".join(f" [{each}]" for each in details)
    return normalised(symptom)


def normalised(signature: str) -> str:
    """Corrupt memory ends a process by any of three signals and anywhere, so they count as one.

    Stored signatures may name one of them, and a function.
    """
    return _CORRUPTION.sub("ended with SIGSEGV, SIGBUS or SIGABRT", signature)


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
    found = _raised_at(outcome)
    return "" if "/ir/transform.py:" in found else found.rpartition("/")[2]  # It calls every pass.


def _raised_at(outcome: Outcome) -> str:
    frames = _FRAME.findall(outcome.log) if outcome.verdict is not Verdict.CRASH else []
    found = (f"{path}:{line}" for path, line in reversed(frames) if not _PLUMBING.search(path))
    return next(found, "")
