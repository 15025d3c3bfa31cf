"""State for each event loop, timers, cancellation and threads."""
