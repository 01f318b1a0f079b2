"""Earlier names for parts of `fuser_dsl.scheduling`."""

from fuser_dsl.scheduling import Stream, Traffic, traffic
from fuser_dsl.scheduling.streams import MINOR

__all__ = ["MINOR", "Stream", "Traffic", "traffic"]
