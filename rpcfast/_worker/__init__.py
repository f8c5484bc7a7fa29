"""This process's worker: the public functions, the wiring of its parts, and LocalCluster."""
