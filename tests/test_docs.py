import importlib
import re

import pytest

from manual import examples, pages, public_names, run_examples
from support import ROOT

PAGES = pages(ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_examples(examples(page), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_results_page_is_made_from_the_stored_rows(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "perf")
    maker = importlib.import_module("page")
    assert maker.PAGE.read_text() == maker.page(), "run `make results`"


def test_the_public_names_exist_and_the_examples_import_no_others():
    public = set()
    for module, name in public_names(ROOT):
        assert hasattr(importlib.import_module(module), name), f"{module}.{name}"
        public |= {module, f"{module}.{name}"}
    text = "\n".join(page.read_text() for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")])
    imports = re.findall(r"from (relay_gym[\w.]*) import ([\w, ]+)", text)
    used = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    assert used - public == set()
