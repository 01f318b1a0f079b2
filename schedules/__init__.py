"""The built-in schedulers. Each uses only what `fuser_dsl.scheduling` offers to anyone."""

from fuser_dsl import siblings

siblings.alias(__name__)

from .inner_outer import InnerOuterPersistent
from .inner_persistent import InnerPersistent
from .outer_persistent import OuterPersistent
from .pointwise import Pointwise
from .reduction import Reduction
from .stencil import Stencil
from .transpose import Transpose

SCHEDULERS = (
    Reduction,
    Stencil,
    Transpose,
    Pointwise,
    InnerPersistent,
    OuterPersistent,
    InnerOuterPersistent,
)

__all__ = ["SCHEDULERS"]
