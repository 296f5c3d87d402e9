"""What the site has beyond `docs/`: the pages in the root, and a reference made from docstrings."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
FROM_ROOT = {"README.md": "index.md", "CHANGELOG.md": "", "CONTRIBUTING.md": ""}


def on_files(files: Any, config: Any) -> Any:
    for name, place in FROM_ROOT.items():
        text = (ROOT / name).read_text().replace("](docs/", "](")
        files.append(File.generated(config, place or name, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, config: Any, files: Any) -> str:
    """A link to a file that is only in the repository becomes that file's path."""

    def linked(found: re.Match[str]) -> str:
        base = ROOT if page.file.generated_by else Path(page.file.abs_src_path).parent
        path = (base / found[2]).resolve()
        if not path.exists() or path.is_relative_to(ROOT / "docs"):
            return found[0]
        if path.parent == ROOT and path.name in FROM_ROOT:
            up = "../" * page.file.src_uri.count("/")
            return f"[{found[1]}]({up}{FROM_ROOT[path.name] or path.name})"
        return f"{found[1]} (`{path.relative_to(ROOT)}`)"

    markdown = re.sub(r"\[([^\]]+)\]\((?!http)([^)#\s]+)\)", linked, markdown)
    if page.file.src_uri == "reference/api.md":
        markdown = "\n\n".join([markdown, *reference(markdown)])
    return markdown


def reference(table: str) -> Iterator[str]:
    """A section for each module in the table of public names."""
    for module, cell in re.findall(r"^\| `(\S+)` \| (.*?) \|", table, re.MULTILINE):
        names = re.findall(r"`(\w+)`", cell)
        yield f"## {module}"
        for name in importlib.import_module(module).__all__ if "__all__" in cell else names:
            yield f"::: {module}.{name}"
