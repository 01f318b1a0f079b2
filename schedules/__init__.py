"""The built-in schedulers. Each uses only what `fuser_dsl.scheduling` offers to anyone."""

from fuser_dsl import aliases

aliases.alias(__name__)

from .attention import Attention
from .inner_outer import InnerOuterPersistent
from .inner_persistent import InnerPersistent
from .matmul import Matmul
from .outer_persistent import OuterPersistent
from .pointwise import Pointwise
from .reduction import Reduction
from .scan import Scan
from .siblings import Siblings
from .stencil import Stencil
from .transpose import Transpose
from .update import Update

SCHEDULERS = (
    Matmul,
    Attention,
    Reduction,
    Stencil,
    Transpose,
    Pointwise,
    InnerPersistent,
    OuterPersistent,
    InnerOuterPersistent,
    Scan,
    Update,
    Siblings,
)

__all__ = ["SCHEDULERS"]
