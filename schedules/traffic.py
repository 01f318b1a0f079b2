"""Earlier names for parts of `fuser_dsl.scheduling`."""

from fuser_dsl.scheduling import Stream, Traffic, traffic

__all__ = ["Stream", "Traffic", "traffic"]
