"""How the command says that something went wrong."""

import re
import sys

# Error messages repeat a misplaced argument, which may be a URL with a password.
_CREDENTIALS = re.compile(r"(?<=://).*(?=@)|(?<![^\s'\"(=])[^\s'\"(:]*:(?!//)\S*(?=@)|(?<=password=)[^&]*")
_LONGEST_LINE = 1000


class Failure(Exception):
    """What was asked for could not be done."""

    exit_code = 1


class UsageError(Failure):
    """An argument is wrong."""

    exit_code = 2


def printable(text: str) -> str:
    """Return `text` in ASCII, with nothing in it that a terminal would act on."""
    return re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], text)


def print_error(message: str) -> None:
    line = _CREDENTIALS.sub("***", printable(message))
    print("keyedlock:", line[:_LONGEST_LINE] + "..." * (len(line) > _LONGEST_LINE), file=sys.stderr)
