"""The `keyedlock` command. It needs the extra "cli"."""

from keyedlock.cli._main import main

__all__ = ["main"]
