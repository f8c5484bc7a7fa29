"""Executor and services: work that outlives the workers that do it."""
