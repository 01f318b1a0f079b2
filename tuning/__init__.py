"""The autotuner: it searches for faster kernels, and stores the winners for the runtime to use."""

from fuser_dsl import aliases

aliases.alias(__name__)

from fuser_dsl.store.records import Trial

from .api import tune, tune_many
from .notebook import explore
from .results import Result

__all__ = ["Result", "Trial", "explore", "tune", "tune_many"]
