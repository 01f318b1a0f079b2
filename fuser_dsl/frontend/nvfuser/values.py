"""nvFuser's questions about a value."""

from __future__ import annotations

from fuser_dsl.frontend.scheduling import Schedulable
from fuser_dsl.frontend.sizes import spelled
from fuser_dsl.ir.expr import Expr


class ScalarInspection:
    _value: Expr

    def __repr__(self) -> str:
        return spelled(self._value)


class TensorInspection(Schedulable):
    def __repr__(self) -> str:
        return self.name
