"""Earlier names for parts of `fuser_dsl.scheduling`."""

from fuser_dsl.scheduling import MAY_BE_ZERO, Scheduler, Space  # noqa: F401
from fuser_dsl.scheduling.sizing import *  # noqa: F403
