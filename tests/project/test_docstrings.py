"""Every example in a docstring runs, after those of its module's docstring, which set the scene."""

import doctest
from importlib import import_module

import pytest
from support.pages import ROOT


def modules():
    for package in ("fuser_dsl", "schedules", "tuning"):
        for path in sorted((ROOT / package).rglob("*.py")):
            if ">>> " in path.read_text():
                parts = path.relative_to(ROOT).with_suffix("").parts
                yield import_module(".".join(parts).removesuffix(".__init__"))


def doctests():
    for module in modules():
        scene = doctest.DocTestParser().get_examples(module.__doc__)
        for test in doctest.DocTestFinder().find(module):
            if test.examples and test.name != module.__name__:
                test.examples[:0] = scene
                yield pytest.param(test, id=test.name)


@pytest.mark.parametrize("test", list(doctests()))
def test_the_example_gives_what_it_shows(test):
    assert doctest.DocTestRunner().run(test).failed == 0
