"""The server's half of the protocol, run by the client over a `Store` that only keeps rows."""
