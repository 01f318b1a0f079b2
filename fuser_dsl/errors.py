"""The errors that users see. Anything else that escapes is a bug of ours."""

import linecache
import sys
from traceback import walk_tb

_NOT_THE_USERS = {"fuser_dsl", "torch", "IPython", "contextlib", "functools"}


class FuserError(RuntimeError):
    """The base of every error that fuser-dsl raises on purpose."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the user's own lines and the message. `%debug` has every frame."""
        cells, lines = sys.modules["IPython"].get_ipython().compile, []
        for frame, number in walk_tb(self.__traceback__):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS:
                file = frame.f_code.co_filename
                place = " ".join(cells.format_code_name(file) or ("File", file))
                lines += [
                    f"{place}, line {number}",
                    f"    {linecache.getline(file, number).strip()}",
                ]
        return [*lines, f"{type(self).__name__}: {self}", *getattr(self, "__notes__", ())]


class DefinitionError(FuserError):
    """The math is ill-formed."""


class ScheduleError(FuserError):
    """A scheduling step, or a whole schedule, is refused."""


class CommunicationError(FuserError):
    """Another process did not answer."""


class InputError(FuserError):
    """The arguments of a call do not fit the definition."""
