"""`within=`, `fallback=`, re-entry and `many`. Each is built from plain requests, which it owns."""
