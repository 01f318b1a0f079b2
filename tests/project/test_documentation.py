"""Every Python example in the documentation runs."""

import os
import re
import sys
from types import ModuleType
from unittest.mock import patch

import pytest
from support.pages import PAGES, README, examples


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    module = ModuleType(f"examples_of_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, FUSER_DSL_CACHE=str(tmp_path / "cache")):
        for example in examples(page):
            exec(compile(example, page, "exec"), vars(module))


def test_the_readme_has_an_example():
    assert examples(README)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
