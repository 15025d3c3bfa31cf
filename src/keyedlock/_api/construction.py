"""The checks on what every object that lives on a backend is constructed with."""

from keyedlock._api.errors import Subject, label_of
from keyedlock._api.keys import InnerName, check_name
from keyedlock._api.protocols import Backend


def checked_subject(owner: object, name: str | None, backend: object) -> Subject:
    """Refuse a bad `name` or `backend`, and return what labels the errors of `owner`."""
    check_backend(type(owner).__name__, backend)
    check_name(type(owner).__name__, name, backend)
    if isinstance(name, InnerName) and name.owner is not None:
        return name.owner
    return Subject(label_of(owner, name), name)


def check_backend(kind: str, backend: object) -> None:
    """Refuse a `backend=` that is not one, such as a URL or a client."""
    if backend is not None and (isinstance(backend, type) or not isinstance(backend, Backend)):
        raise TypeError(
            f"{kind}: backend must be a backend, such as MemoryBackend() or RedisBackend(url), "
            f"not {type(backend).__name__}."
        )
