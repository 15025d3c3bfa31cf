"""What the `keyedlock` command reads of any networked backend."""
