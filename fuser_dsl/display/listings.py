"""Loop nests and code, as strings that a notebook highlights."""

from __future__ import annotations

import difflib
import re
from html import escape
from itertools import groupby
from typing import Any

from fuser_dsl.display.markup import BLUE, GREEN, GREY, ORANGE, PURPLE, View, pre, span

_LOOP = re.compile(r"( *)for (.*) in (.*?):(  # \w+)?")
_ALLOCATION = re.compile(r"( *)allocate (.*?)(  # .*)?")
_CHANGES = {
    "+": "background-color:rgba(46,160,67,0.22)",
    "-": "background-color:rgba(248,81,73,0.22)",
}


class LoopNest(View):
    """The text of a schedule's loops."""

    def diff(self, after: str) -> View:
        """The lines that go (-) and come (+) between these loops and those `after`."""
        if not isinstance(after, str):
            raise TypeError(
                f"diff takes another loop nest, such as fd.loop_nest(), "
                f"and got a {type(after).__name__}."
            )
        old, new = self.splitlines(), after.splitlines()
        # A line that only moved in or out is the same line.
        matcher = difflib.SequenceMatcher(
            a=[x.lstrip() for x in old], b=[x.lstrip() for x in new], autojunk=False
        )
        lines = []
        for change, start, stop, new_start, new_stop in matcher.get_opcodes():
            if change != "equal":
                lines += [("-", line) for line in old[start:stop]]
            lines += [(" " if change == "equal" else "+", line) for line in new[new_start:new_stop]]

        def marked(sign: str, line: str) -> str:
            html = f"{sign} {_loop_line(line)}"
            return f'<span style="{_CHANGES[sign]}">{html}</span>' if sign in _CHANGES else html

        text = "\n".join(f"{sign} {line}" for sign, line in lines)
        return View._of(text, pre("\n".join(marked(*line) for line in lines)))

    def _repr_html_(self) -> str:
        return pre("\n".join(map(_loop_line, self.splitlines())))


def _loop_line(line: str) -> str:
    """Names may hold anything, so whole lines are matched, and not tokens."""
    if found := _LOOP.fullmatch(line):
        indent, name, extent, binding = found.groups("")
        keyword = f"color:{BLUE}"
        loop = f"{span('for', keyword)} {escape(name)} {span('in', keyword)} {escape(extent)}:"
        return indent + loop + (binding and span(binding, f"color:{ORANGE};font-weight:bold"))
    if found := _ALLOCATION.fullmatch(line):
        indent, name, notes = found.groups("")
        storage = notes and span(notes, f"color:{PURPLE};font-weight:bold")
        return indent + span(f"allocate {name}", f"color:{PURPLE}") + storage
    return escape(line)


class Code(View):
    """Source text in a language that Pygments knows."""

    _language: str

    def _repr_html_(self) -> str:
        from pygments.lexers import get_lexer_by_name
        from pygments.token import Comment, Keyword, Name, Number, String

        colours = {Keyword: BLUE, Name.Function: BLUE, Number: GREEN, String: ORANGE, Comment: GREY}

        def colour(token: tuple[Any, str]) -> str | None:
            return next((found for kind, found in colours.items() if token[0] in kind), None)

        tokens = get_lexer_by_name(self._language).get_tokens(str(self))
        texts = ((c, "".join(text for _, text in run)) for c, run in groupby(tokens, colour))
        return pre("".join(span(x, f"color:{c}") if c else escape(x) for c, x in texts))


def code(text: str, language: str) -> Code:
    listing = Code(text)
    listing._language = language
    return listing
