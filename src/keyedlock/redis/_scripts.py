"""Building a Lua script from its parts."""

import functools
import hashlib
import re
from dataclasses import dataclass
from importlib import resources

# Releases and renewals must work when Redis is out of memory. Any flag also makes a replica refuse at once.
_SHEBANG = "#!lua flags=allow-oom\n"
_INCLUDE = re.compile(r"^ *-- include: (.+)$", re.MULTILINE)


@dataclass(frozen=True)
class Script:
    source: str

    @functools.cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


@functools.cache
def load_script(name: str) -> Script:
    """Return `lua/<name>.lua`, with each `-- include: a, b` line replaced by those files."""
    return Script(_SHEBANG + _expand(name))


@functools.cache
def with_flags(script: Script, flags: str) -> Script:
    """Return `script` with `flags` in place of `allow-oom`. With none, a full Redis refuses to run it."""
    shebang = f"#!lua flags={flags}" if flags else "#!lua"
    return Script(shebang + "\n" + script.source.partition("\n")[2])


def _expand(name: str) -> str:
    source = (resources.files(__package__) / "lua" / f"{name}.lua").read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda line: "\n".join(map(_expand, line[1].split(", "))), source)
