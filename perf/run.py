"""Run every measurement, one after another, and print one table. Nothing else should be running.

A full run takes hours. Each script also runs alone, and takes the names of its parts.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

SCRIPTS = (
    "goals",
    "rewrite",
    "forking",
    "generation",
    "campaigns",
    "oracle",
    "tracing",
    "importing",
    "optimize",
    "programs",
    "layout",
    "layout_planted",
    "scaling",
    "soak",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", help=f"any of: {', '.join(SCRIPTS)}")
    parser.add_argument("--quick", action="store_true", help="short runs, which prove no target")
    arguments = parser.parse_args()
    print(
        "| What | Measured | Peer, in the same run | Target | |\n" + "| --- " * 5 + "|", flush=True
    )
    failed = []
    for name in arguments.scripts or SCRIPTS:
        script = Path(__file__).with_name(f"{name}.py")
        if subprocess.call([sys.executable, script, *["--quick"] * arguments.quick]):
            failed.append(name)
    if failed:
        sys.exit(f"these did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
