"""The autotuner: it searches for faster kernels, and stores the winners for the runtime to use."""

from fuser_dsl.runtime.store_records import Trial
from tuning.api import tune, tune_many
from tuning.notebook import explore
from tuning.results import Result

__all__ = ["Result", "Trial", "explore", "tune", "tune_many"]
