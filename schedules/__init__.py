"""The built-in schedulers. Each uses only what `fuser_dsl.scheduling` offers to anyone."""

from fuser_dsl import siblings

siblings.alias(__name__)

from .inner_outer import InnerOuterPersistent
from .inner_persistent import InnerPersistent
from .outer_persistent import OuterPersistent
from .pointwise import Pointwise
from .reduction import Reduction
from .scan import Scan
from .stencil import Stencil
from .transpose import Transpose
from .update import Update

SCHEDULERS = (
    Reduction,
    Stencil,
    Transpose,
    Pointwise,
    InnerPersistent,
    OuterPersistent,
    InnerOuterPersistent,
    Scan,
    Update,
)

__all__ = ["SCHEDULERS"]
