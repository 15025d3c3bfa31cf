"""The checks on what every object that lives on a backend is constructed with."""

from keyedlock._core import checks
from keyedlock._core.errors import label_of
from keyedlock._core.keys import check_name
from keyedlock._core.protocols import Backend


def checked_label(owner: object, name: str | None, backend: object, on_event: object) -> str:
    """Refuse a bad `name`, `backend` or `on_event`, and return how messages refer to `owner`."""
    check_backend(type(owner).__name__, backend)
    check_name(type(owner).__name__, name, backend)
    label = label_of(owner, name)
    if on_event is not None:
        checks.plain_function(f"{label}: on_event", on_event)
    return label


def check_backend(kind: str, backend: object) -> None:
    """Refuse a `backend=` that is not one, such as a URL or a client."""
    if backend is not None and (isinstance(backend, type) or not isinstance(backend, Backend)):
        raise TypeError(
            f"{kind}: backend must be a backend, such as MemoryBackend() or RedisBackend(url), "
            f"not {type(backend).__name__}."
        )
