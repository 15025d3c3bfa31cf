"""Per-key locks, slots and rates for asyncio."""
