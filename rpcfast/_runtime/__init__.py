"""Futures, the thread pool and the clock. They work with no group at all."""
