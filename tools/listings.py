"""Run the examples in the given pages, and rewrite the listings that follow them.

A listing's language says what it shows of the example just above it:

    text   what the example printed
    diff   what its last step did to the loops of `fd`
    tir    the TIR of `fd` for an H100, abridged
"""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from fuser_dsl import FusionDefinition, settings
from fuser_dsl.planning import registry
from tools.abridged_tir import abridged

_LISTING = r"\n```(text|diff|tir)\n(?:(?!```).*\n)*```\n"
_EXAMPLE = re.compile(
    rf"^```python\n(?P<code>(?:(?!```).*\n)*)```\n(?P<listings>(?:{_LISTING})*)", re.MULTILINE
)


def refreshed(page: Path, scope: dict[str, Any]) -> str:
    """The page with its listings made anew. Its examples run in order, in `scope`."""
    text = page.read_text()

    def run(example: re.Match[str]) -> str:
        padding = "\n" * text.count("\n", 0, example.start("code"))  # for tracebacks' lines
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(padding + example["code"], page, "exec"), scope)
        shown = {
            "text": printed.getvalue,
            "diff": lambda: _last_change(scope["fd"]),
            "tir": lambda: _tir(scope["fd"]),
        }
        kinds = re.findall(_LISTING, example["listings"])
        listings = "".join(f"\n```{kind}\n{shown[kind]().rstrip()}\n```\n" for kind in kinds)
        return f"```python\n{example['code']}```\n{listings}"

    with own_schedulers():
        return _EXAMPLE.sub(run, text)


@contextmanager
def own_schedulers() -> Iterator[None]:
    """A scheduler that one page registers must not plan the fusions of the next."""
    try:
        with patch.dict(registry._registered):
            yield
    finally:
        registry.schedulers.cache_clear()
        settings.invalidate()


def _last_change(fd: FusionDefinition) -> str:
    before = fd.copy()
    before.undo()
    return before.loop_nest().diff(fd.loop_nest())


def _tir(fd: FusionDefinition) -> str:
    """The inputs of `fd` must be float32, and of constant sizes."""
    stages = (fd._math().stages[number] for number in fd._math().inputs)
    inputs = [torch.empty([size.value for size in stage.shape], device="meta") for stage in stages]
    (kernel,) = fd.explain(inputs, target="cuda").kernels
    return abridged(kernel.tir.script())


if __name__ == "__main__":
    pages = [Path(name).resolve() for name in sys.argv[1:]]
    with TemporaryDirectory() as scratch, chdir(scratch):  # some examples write files
        for path in pages:
            if re.search(f"```\n{_LISTING}", path.read_text()):
                path.write_text(refreshed(path, {"__name__": __name__}))
