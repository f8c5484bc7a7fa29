"""Distributed autograd. `contexts` and `plugin` load without torch, and the rest on first need."""
