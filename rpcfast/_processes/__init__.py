"""Starts processes, here and on other hosts, and keeps them running."""
