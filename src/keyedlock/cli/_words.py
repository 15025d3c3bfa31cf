"""Keys and names as they are typed at a shell. Whatever is written here can be read back."""

import contextlib
import itertools
import re
import shlex
import warnings
from collections.abc import Hashable, Iterator
from uuid import UUID

from keyedlock._api.keys import GLOBAL
from keyedlock._api.portable import decode_key, encode_key
from keyedlock._remote.inspect.inspector import INNER_NAMES
from keyedlock._urls import kind_of
from keyedlock.cli._errors import UsageError

# Only an int as Python writes it, so that 007, 1_000 and 0x10 are the text that they look like.
_LITERAL = re.compile(r"""(0|-?[1-9][0-9]*|GLOBAL)\Z|b?['"]|\(|UUID\(""")
_BARE = re.compile(r"\w[\w@%+=:,./-]*", re.ASCII)
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'["$`!]|\\\\')
_MAX_LOOKALIKES = 32


def read_key(word: str) -> Hashable:
    """Return the key that a Python literal stands for. Any other word is a `str`."""
    if not word:
        raise UsageError("KEY is empty.")
    if not _LITERAL.match(word):
        _refuse_option(word)
        refuse_url("KEY", word)
    try:
        key = _literal(word) if _LITERAL.match(word) else word
    except ValueError:
        raise UsageError(
            f"Cannot read the key {word}. Write text, 42, \"'42'\", \"b'x'\", \"UUID('...')\", "
            "\"('a',1)\" or GLOBAL."
        ) from None
    try:
        encode_key(key)
    except ValueError as error:
        raise UsageError(f"Cannot use that key: {error}") from None
    return key


def read_name(word: str) -> str:
    """Return the name as a backend sees it."""
    _refuse_option(word)
    refuse_url("NAME", word)
    name = word
    if word.startswith(("'", '"')):
        with contextlib.suppress(ValueError):
            name = str(_literal(word))
    if not name:
        raise UsageError("NAME is empty.")
    return "$" + name if name.startswith("$") and not name.startswith(("$$", *INNER_NAMES)) else name


def key_word(text: str) -> str:
    """Return what to type at a shell for the key that is stored as `text`."""
    inside = text[1:-1]
    is_bare = text.startswith("'") and _BARE.fullmatch(inside) and not _LITERAL.match(inside)
    return inside if is_bare and not _is_server_url(inside) else _quoted(text)


def name_word(name: str) -> str:
    is_plain = name.isascii() and name.isprintable() and not name.startswith(("'", '"', "-"))
    return shlex.quote(name) if is_plain and not _is_server_url(name) else _quoted(ascii(name))


def _is_server_url(word: str) -> bool:
    return kind_of(word) in ("redis", "postgres")


def refuse_url(what: str, word: str) -> None:
    """Refuse a server's URL given as an argument, or it would be printed back with its password."""
    if _is_server_url(word):
        raise UsageError(f"{what} looks like a server's URL. Give that with --url.")


def lookalikes(key: Hashable) -> list[Hashable]:
    """Return keys of other types that print like `key`, such as "42" for 42."""
    found = []
    for other in itertools.islice(_spellings(key), _MAX_LOOKALIKES):
        with contextlib.suppress(ValueError):
            if encode_key(other) != encode_key(key) and other not in found:
                found.append(other)
    return found


def _spellings(key: Hashable) -> Iterator[Hashable]:
    text = key.decode(errors="replace") if isinstance(key, bytes) else str(key)
    yield from (key, text)
    if isinstance(key, tuple):
        yield encode_key(key)
        parts = (dict.fromkeys(itertools.islice(_spellings(part), _MAX_LOOKALIKES)) for part in key)
        yield from itertools.product(*parts)
        return
    yield text.encode(errors="replace")
    if text == str(GLOBAL):
        yield GLOBAL
    for convert in (int, UUID, _literal):
        with contextlib.suppress(ValueError):
            yield convert(text)


def _literal(word: str) -> Hashable:
    with warnings.catch_warnings(action="ignore"):  # Python warns of an escape such as \d, and keeps it.
        return decode_key(word)


def _refuse_option(word: str) -> None:
    """Refuse an unknown option. The parser passes those on as arguments, so that a key can be negative."""
    if word.startswith("-"):
        option = word.partition("=")[0]
        raise UsageError(f"No such option: {option}. Text that starts with a dash is written \"'-text'\".")


def _quoted(text: str) -> str:
    """Quote for a shell. Prefer double quotes where they are safe, because a literal contains single ones."""
    if shlex.quote(text) == text or _SPECIAL_IN_DOUBLE_QUOTES.search(text):
        return shlex.quote(text)
    return f'"{text}"'
