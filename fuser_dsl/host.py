"""Host programs written by hand, from the statements that every plan is made of."""

from fuser_dsl.frontend.hosting.program import Program

__all__ = ["Program"]
