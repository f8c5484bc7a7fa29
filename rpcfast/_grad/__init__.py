"""Distributed autograd. `contexts` and `service` load without torch, and the rest on first need."""
