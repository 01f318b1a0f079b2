"""The errors that users see. Anything else that escapes is a bug of ours."""


class FuserError(RuntimeError):
    """The base of every error that fuser-dsl raises on purpose."""


class DefinitionError(FuserError):
    """The math is ill-formed."""


class ScheduleError(FuserError):
    """A scheduling step, or a whole schedule, is refused."""


class CommunicationError(FuserError):
    """Another process did not answer."""


class InputError(FuserError):
    """The arguments of a call do not fit the definition."""
