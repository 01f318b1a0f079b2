"""The `fuser-dsl` command."""

from tuning.cli.app import main

__all__ = ["main"]
