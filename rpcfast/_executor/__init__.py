"""The Executor: a pool of processes, or of a group's workers, that runs tasks."""
