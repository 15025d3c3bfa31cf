"""What all backends across a network share. It imports no client library."""
