"""Reading the manual: its examples and its table of public names."""

import importlib
import re
import subprocess
import sys


def pages(root):
    return sorted([*root.glob("*.md"), *root.glob("docs/**/*.md")])


def examples(page):
    """The examples of one page as one program, since they build on each other."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def run_examples(program, folder):
    (folder / "examples.py").write_text(program)
    command = [sys.executable, "examples.py"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def public_names(root):
    """Each module and name that docs/reference/api.md lists."""
    [page] = root.glob("docs/**/api.md")
    rows = re.findall(r"^\| `(\S+)` \| (.*?) \|", page.read_text(), re.M)
    for path, cell in rows:
        module = importlib.import_module(path)
        for name in module.__all__ if "__all__" in cell else re.findall(r"`(\w+)`", cell):
            yield path, name
