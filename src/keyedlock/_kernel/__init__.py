"""One request, its queue, a task's open blocks, deadlock, and the memory engine."""
