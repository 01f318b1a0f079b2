"""nvFuser's `IdModel`: which axes of a fusion's tensors are the same axis."""

from fuser_dsl.compat.idm import IdMappingMode, IdModel, ValGraph

__all__ = ["IdMappingMode", "IdModel", "ValGraph"]
