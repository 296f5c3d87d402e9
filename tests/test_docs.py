import importlib
import re
import subprocess
import sys

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    """The examples of one page share a process, since they build on each other."""
    (tmp_path / "examples.py").write_text("\n".join(examples(page)))
    command = [sys.executable, "examples.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def public_names():
    rows = re.findall(r"^\| `(\S+)` \| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.M)
    for name, cell in rows:
        module = importlib.import_module(name)
        for member in module.__all__ if "__all__" in cell else re.findall(r"`(\w+)`", cell):
            assert hasattr(module, member), f"{name}.{member}"
            yield from (name, f"{name}.{member}")


def test_the_public_names_exist_and_the_examples_import_no_others():
    text = "\n".join(page.read_text() for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")])
    imports = re.findall(r"from (relay_gym[\w.]*) import ([\w, ]+)", text)
    used = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    assert used - set(public_names()) == set()
