"""The short cut for large parts between workers on one host."""
