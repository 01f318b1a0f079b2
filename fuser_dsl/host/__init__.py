"""Host programs written by hand, from the statements that every plan is made of."""

from fuser_dsl.host.program import Program

__all__ = ["Program"]
