"""The autotuner. The code is in the top-level folder `tuning/`."""

from typing import TYPE_CHECKING

from fuser_dsl import aliases

if TYPE_CHECKING:
    from tuning import *  # noqa: F403

aliases.load(__name__)
