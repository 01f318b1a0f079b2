"""nvFuser's `version()`."""

from importlib import metadata

from torch.torch_version import TorchVersion


def version() -> str:
    """fuser-dsl's own version. It compares with strings as versions do: "0.10" > "0.9"."""
    return TorchVersion(metadata.version("fuser-dsl"))
