"""The built-in schedulers. The code is in the top-level folder `schedules/`."""

from typing import TYPE_CHECKING

from fuser_dsl import aliases

if TYPE_CHECKING:
    from schedules import *  # noqa: F403

aliases.load(__name__)
