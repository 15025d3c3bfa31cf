"""What a scan of the stored keys finds."""

import functools
import re
from dataclasses import dataclass

from keyedlock._api.portable import decode_key

_STRING_OR_MARK = re.compile(r"""'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*"|[(),]""")


@dataclass(slots=True)
class Sighting:
    """What a scan saw of a key. It is kept small, as there may be a million."""

    name: str
    key: str
    holders: int = 0
    waiters: int = 0
    standing: frozenset[str] = frozenset()
    job_ids: set[str] | None = None

    @property
    def text(self) -> str:
        return f"({self.name!a},{self.key})"

    def add_job_id(self, job_id: str) -> None:
        self.job_ids = self.job_ids or set()
        self.job_ids.add(job_id)


def split_text(text: str) -> tuple[str | None, str, str | None]:
    """Return the name, key and job id in a stored text, or no name. It is far quicker than `decode_key`."""
    depth, cuts = 0, [0]
    for mark in _STRING_OR_MARK.finditer(text):
        depth += (mark[0] == "(") - (mark[0] == ")")
        if depth == 1 and mark[0] == ",":
            cuts.append(mark.start())
    if depth or len(cuts) not in (2, 3) or not (text.isascii() and text.isprintable() and text[-1] == ")"):
        return None, "", None
    name, key, *job_id = (text[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], -1], strict=True))
    return _read_name(name), key, job_id[0] if job_id else None


@functools.lru_cache(1000)
def _read_name(text: str) -> str | None:
    try:
        name = decode_key(text)
    except ValueError:
        return None
    return name if isinstance(name, str) else None
