"""`override_backend` tests an application without its backend, and `BackendContract` tests a backend.

Only `BackendContract` needs the extra "testing".
"""

from typing import TYPE_CHECKING

from keyedlock._api.errors import needs_extra
from keyedlock.testing._override import override_backend

__all__ = ["BackendContract", "override_backend"]

if TYPE_CHECKING:
    from keyedlock.testing._contract import BackendContract
else:

    def __getattr__(name: str) -> object:
        if name != "BackendContract":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("testing", "anyio", "pytest"):
            import anyio  # noqa: F401 - Its pytest plugin runs the tests.
            import pytest
        # By default, pytest shows the values in a failed assert only in the user's own test files.
        pytest.register_assert_rewrite(f"{__name__}._contract")
        from keyedlock.testing._contract import BackendContract

        globals()[name] = BackendContract
        return BackendContract
