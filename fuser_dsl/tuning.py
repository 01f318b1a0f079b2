"""The autotuner. The code is in the top-level folder `tuning/`."""

from typing import TYPE_CHECKING

from fuser_dsl import siblings

if TYPE_CHECKING:
    from tuning import *  # noqa: F403

siblings.load(__name__)
