"""Every Python example in the documentation runs, and what the pages show is current."""

import os
import re
import sys
from types import ModuleType
from unittest.mock import patch

import pytest
from support.pages import PAGES, README, ROOT, examples

from tools import api_reference, chart, listings

STALE = "Run `make docs`, and read the difference."


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_in_order_and_give_the_listings_shown(page, tmp_path, monkeypatch):
    module = ModuleType(f"examples_of_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, FUSER_DSL_CACHE=str(tmp_path / "cache")):
        assert listings.refreshed(page, vars(module)) == page.read_text(), STALE


def test_a_stale_listing_is_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 6\n```\n\n```python\nprint(x * 7)\n```\n\n```text\n41\n```\n")
    assert listings.refreshed(page, {}) == page.read_text().replace("41", "42")


def test_the_chart_has_the_figures_of_the_performance_page(tmp_path):
    def figures(path):
        return re.findall(r">(\d+\.\d\d)</text>", path.read_text())

    chart.draw(tmp_path / "speed.svg")
    assert figures(tmp_path / "speed.svg") == figures(ROOT / "docs/speed.svg") != [], STALE


def test_the_api_reference_has_every_public_name():
    """Its wording may lag behind the docstrings until the next `make docs`, but not its names."""

    def names(text):
        return set(re.findall(r"^#+ .*|(?<=^- \*\*`)[\w.]+", text, re.MULTILINE))

    generated = names(api_reference.reference())
    assert {"### TensorView", "TensorView.split", "softmax", "tune"} <= generated
    assert names(api_reference.PAGE.read_text()) == generated, STALE


def test_the_readme_has_an_example():
    assert examples(README)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"`.*?`", "", prose(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
