"""Starting the command, and ending it with one line whatever went wrong. This needs no extra."""

import importlib.metadata
import io
import os
import sys
from typing import NoReturn

from keyedlock._api.errors import KeyedLockError, needs_extra
from keyedlock.cli._errors import Failure, UsageError, print_error

_INTERRUPTED = 130


def main() -> NoReturn:
    """Run the `keyedlock` command with the arguments in `sys.argv`, and exit."""
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # It was closed, as by `>&-`.
            setattr(sys, stream, io.StringIO())
    try:
        status = _run()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception as error:
        status = getattr(error, "exit_code", 1)
        print_error(_explain(error))
    try:
        sys.stdout.flush()
    except OSError:
        # Discard the output, or Python would flush it again at exit and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _run() -> int:
    if sys.argv[1:] == ["--version"]:
        print("keyedlock", importlib.metadata.version("keyedlock"))
        return 0
    with needs_extra("cli", "redis", "rich", "typer"):
        from keyedlock.cli._app import HELP, app

    arguments = sys.argv[1:] or ["--help"]
    if arguments[0].startswith("-") and arguments[0] not in HELP:
        raise UsageError("Options go after the command, such as ls or show. Use --help to see them all.")
    return app(arguments, prog_name="keyedlock", standalone_mode=False) or 0


def _explain(error: Exception) -> str:
    # Typer's usage errors are click's in some versions, and its own in others.
    if hasattr(error, "format_message"):
        return " ".join(error.format_message().split())
    if isinstance(error, Failure | KeyedLockError | ModuleNotFoundError):
        return str(error)
    return f"{type(error).__name__}: {error}"
