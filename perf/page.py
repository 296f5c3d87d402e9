"""Make the page of results from the stored rows, with the scripts' docstrings as their methods."""

from __future__ import annotations

import ast
from pathlib import Path

from peers import FORMAT, RESULTS

from relay_gym.core.storage import read_record, write_file

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "results.md"
FIRST = ("goals", "rewrite", "optimize", "programs", "layout", "campaigns")

HEAD = """# Results

These figures were measured under Linux, with Python 3.11 and the versions in `constraints.txt`.
Each stands beside its peer from the same run, and nothing else ran, unless its part says otherwise.
Each part names its machine and the version of relay-gym that was measured. Do not compare times
from different machines.

`make perf` measures everything again, which takes hours. One part runs alone, as in
`python perf/goals.py step`. `make results` then makes this page from `perf/results`."""


def section(script: str) -> str:
    """A table of all of a script's rows, and then the parts' methods and machines.

    A record may have a `note` on its rows, which goes when they are measured again.
    """
    source = ast.parse(RESULTS.with_name(f"{script}.py").read_text())
    functions = [node for node in source.body if isinstance(node, ast.FunctionDef)]
    methods = {node.name: ast.get_docstring(node) or "" for node in functions}
    stored = {path.suffixes[0][1:]: path for path in sorted(RESULTS.glob(f"{script}.*.json"))}
    table, notes = ["| Part | What | Measured | Beside |", "| --- " * 4 + "|"], []
    machines: dict[str, list[str]] = {}
    for part in filter(stored.__contains__, methods | stored):
        record = read_record(stored[part], FORMAT, 1)
        for index, row in enumerate(record["rows"]):
            cells = "" if index else f"`{part}`", row["what"], row["measured"], row["peer"]
            table.append("".join(f"| {cell} " if cell else "| " for cell in cells) + "|")
        machines.setdefault(record["machine"], []).append(f"`{part}`")
        if method := f"{methods.get(part, '')} {record.get('note', '')}".strip():
            notes.append(f"- `{part}`: {' '.join(method.split())}")
    for machine, parts in machines.items():
        which = f" of {', '.join(parts)}" if len(machines) > 1 else ""
        notes.append(f"- Machine{which}: {machine}")
    title = f"## {script.replace('_', ' ').capitalize()}"
    about = f"`perf/{script}.py`. {ast.get_docstring(source)}"
    return "\n\n".join([title, about, "\n".join(table), "\n".join(notes)])


def page() -> str:
    scripts = sorted({path.name.partition(".")[0] for path in RESULTS.glob("*.json")})
    first = [script for name in FIRST for script in scripts if script.startswith(name)]
    return "\n\n".join([HEAD, *map(section, dict.fromkeys(first + scripts))]) + "\n"


if __name__ == "__main__":
    write_file(PAGE, page())
