"""Bytes between workers. Nothing outside this package knows ZeroMQ."""
