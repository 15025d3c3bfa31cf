"""Keeping an object alive on purpose, where its clean-up would do harm."""


def never_collect(value: object) -> None:
    """Keep `value` even through interpreter exit, which a global reference would not."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
