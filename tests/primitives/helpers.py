from tests.support.calls import assert_idle, hold_for

__all__ = ["assert_idle", "hold_for"]
