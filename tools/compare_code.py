"""Check that two revisions generate the same code for every workload, but for its names.

    python -m tools.compare_code main              # against the working tree
    python -m tools.compare_code HEAD~3 HEAD --workloads softmax --shapes one

It compares the TIR for the CPU and for a GPU, and the CUDA source. No GPU is needed. The exit code
is 1 if anything differs.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from itertools import count, islice
from pathlib import Path

from tools import generated_code

ROOT = Path(__file__).parents[1]

_OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check")
_C_TYPE = r"(?:void|bool|signed|unsigned|u?(?:char|short|int|long|longlong|float|double)\d*(?:_t)?)"
_C_NAME = re.compile(
    rf"(?P<type>\b{_C_TYPE}[*& ]+(?:__restrict__ )?)?"
    rf"(?<![\w.])(?!__|{_C_TYPE}\b)(?P<name>[A-Za-z_]\w*)"
)
_KERNEL_NAME = re.compile(r"\bfuser_dsl_\w+")
_ASSEMBLY_NOTE = re.compile(r"^\s*\.(?:file|loc)\s.*\n|^\s*\.section\s+\.debug(?s:.*)", re.M)
_LINES_SHOWN = 40


def listings_of(revision: str | None, options: list[str]) -> dict[str, str]:
    """What a revision generates, or else the working tree, with nothing tuned."""
    with tempfile.TemporaryDirectory(prefix="fuser-dsl-") as folder:
        packages = _installed(revision, Path(folder)) if revision else ROOT
        settings = {"PYTHONPATH": str(packages), "FUSER_DSL_CACHE": f"{folder}/cache"}
        inherited = {name: x for name, x in os.environ.items() if not name.startswith("FUSER_DSL")}
        command = [sys.executable, generated_code.__file__, *options]
        return json.loads(subprocess.check_output(command, env=inherited | settings))


def _installed(revision: str, folder: Path) -> Path:
    """A revision is installed, and not just unpacked, since its entry points are part of it."""
    archive, packages = folder / "source.tar", folder / "packages"
    subprocess.check_call(["git", "archive", "--output", archive, revision], cwd=ROOT)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *_OFFLINE]
    subprocess.check_call([*pip, "--target", packages, archive])
    return packages


def anonymous(title: str, text: str) -> str:
    """The listing with a number for each name that it declares, in order of declaration."""
    language, text = title.split()[-1], _KERNEL_NAME.sub("kernel", text)
    if language == "assembly":
        return _ASSEMBLY_NOTE.sub("", text)
    names: dict[str, str] = {}
    numbers = count()

    def numbered(name: str, is_declared: object) -> str:
        if is_declared:
            names[name] = f"_{next(numbers)}"
        return names.get(name, name)

    if language == "CUDA":
        return _C_NAME.sub(lambda x: (x["type"] or "") + numbered(x["name"], x["type"]), text)
    tree = ast.parse(text)
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.arg))
    for node in sorted(found, key=lambda node: (node.lineno, node.col_offset)):
        if isinstance(node, ast.arg):
            node.arg = numbered(node.arg, True)
        else:
            node.id = numbered(node.id, isinstance(node.ctx, ast.Store))
    return ast.unparse(tree)


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    """The start of a diff for each listing that differs, or that only one side has."""
    for title in {**old, **new}:
        if old.get(title) != new.get(title):
            before, after = (anonymous(title, x.get(title, "")).splitlines() for x in (old, new))
            if lines := list(islice(difflib.unified_diff(before, after), 2, _LINES_SHOWN)):
                yield "\n".join([title, *map(str.rstrip, lines)])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", help="a git revision")
    parser.add_argument("new", nargs="?", help="another; by default, the working tree")
    generated_code.add_options(parser)
    given = parser.parse_args()
    options = ["--shapes", given.shapes, *["--assembly"] * given.assembly]
    options += ["--workloads", *given.workloads] if given.workloads else []
    old, new = listings_of(given.old, options), listings_of(given.new, options)
    found = list(differences(old, new))
    renamed = sum(old.get(title) != new.get(title) for title in old | new) - len(found)
    summary = f"Of {len(old | new)} listings, {len(found)} differ, and {renamed} only in names."
    print(*found, summary, sep="\n\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
