"""The `fuser-dsl` command."""

from .app import main

__all__ = ["main"]
