"""Save the named programs and models, or `valid`, `test` or `models`, and compile their peers.

`optimize.py` then finds all that is slow to make in its caches. This also stores the peers' times
on one thread, for `optimize_try.py`. They are CPU seconds, so the machine need not be idle.
"""

from __future__ import annotations

import dataclasses
import sys
import time

from optimize_cases import Case
from optimize_held_out import TEST
from optimize_models import MODELS
from optimize_peers import by_runtime
from optimize_programs import VALID
from optimize_store import FORMAT, STORE

from relay_gym.compilers.runtime.worker.timing import time_calls
from relay_gym.core.storage import write_record

GROUPS = {"valid": VALID, "test": TEST, "models": MODELS}


def prepare(name: str) -> None:
    """A model is compiled for all cores only, so its stored times lack `torch.compile`."""
    case = MODELS[name](name) if name in MODELS else Case.of(name, (VALID | TEST)[name])
    case.save()
    calls = case.peers()
    print(f"{name}: {len(calls)} variants run", flush=True)
    if name in TEST:
        return
    if case.threads > 1:
        calls.clear()
        calls = dataclasses.replace(case, threads=1).peers(compiling=False)
    timings = time_calls(list(calls.values()), 0.4, time.process_time)
    times = by_runtime({key: each.seconds for key, each in zip(calls, timings, strict=True)})
    fields = {"group": "models" if name in MODELS else "valid", "times": times}
    write_record(STORE / name / "peers.json", FORMAT, 1, fields)


if __name__ == "__main__":
    for word in sys.argv[1:] or GROUPS:
        for each in GROUPS.get(word, [word]):
            prepare(each)
