"""What the `keyedlock` command reads of any backend but memory."""
