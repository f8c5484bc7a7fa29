"""Reads a worker's rank, the world size and the group's address from its launcher."""

import os
import re

from rpcfast._config.options import split_address

DEFAULT_PORT = 29500

# Innermost first: torchrun may run under mpirun, and either may run in a Slurm or Kubernetes job.
_LAUNCHERS = (
    ("RANK", ("WORLD_SIZE",)),
    ("OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",)),
    ("SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")),
    ("JOB_COMPLETION_INDEX", ("WORLD_SIZE",)),
)


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str, minimum: int, maximum: int = 2**31 - 1) -> int | None:
    text = _text(variable)
    if not text:
        return None
    if not re.fullmatch(r"[0-9]+", text) or not minimum <= int(text) <= maximum:
        raise ValueError(
            f"{variable} must be a whole number from {minimum} to {maximum}, but is {text!r}"
        )
    return int(text)


def rank_and_size(rank: int | None, size: int | None) -> tuple[int | None, int | None]:
    """Fill in what the program left out."""
    rank_variable, size_variables = next(
        (launcher for launcher in _LAUNCHERS if _text(launcher[0])), _LAUNCHERS[0]
    )
    rank_source, size_source = "rank", "world_size"
    if rank is None:
        rank, rank_source = _number(rank_variable, 0), rank_variable
    if size is None:
        # A wrapper script may have copied the launcher's rank into RANK, but not its size.
        agreeing = [sizes for name, sizes in _LAUNCHERS if _text(name) == str(rank)]
        candidates = size_variables + sum(agreeing if rank_source == "RANK" else [], ())
        size_source = next(filter(_text, candidates), "WORLD_SIZE")
        size = _number(size_source, 1)
    if size is not None and rank is None:
        if size > 1:
            raise ValueError(f"A group of {size} needs ranks. Pass rank=, or set RANK.")
        rank = 0
    if size is not None and rank is not None and rank >= size:
        raise ValueError(f"{rank_source} is {rank}, but must be below {size_source}, {size}")
    return rank, size


def given_port() -> int | None:
    return _number("MASTER_PORT", 1, 65535)


def master(size: int | None) -> tuple[str, int]:
    """The host and port that `env://` stands for."""
    port = given_port() or DEFAULT_PORT
    if text := _text("MASTER_ADDR"):
        try:
            host, extra_port = split_address(text)
        except ValueError:
            host, extra_port = "", None
        if not host or extra_port:
            raise ValueError(
                f"MASTER_ADDR must be a host name or an IP address with no port, but is {text!r}"
            )
        return host, port
    if _text("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size):
        return "127.0.0.1", port
    # mpirun starts its daemons in a step of their own, which leaves out the first node.
    step = [] if _text("OMPI_COMM_WORLD_RANK") else ["SLURM_STEP_NODELIST"]
    for variable in *step, "SLURM_JOB_NODELIST", "SLURM_NODELIST":
        if nodes := _text(variable):
            several = "," in nodes or "[" in nodes
            # Other steps of the job may join an elastic group from other nodes.
            return (_first_node(nodes) if several or size is None else "127.0.0.1"), port
    if size is None or size == 1:
        return "127.0.0.1", port
    raise ValueError("Set MASTER_ADDR to the host of rank 0, or pass an init_method.")


def _first_node(nodes: str) -> str:
    """The first name in a Slurm host list such as `gpu[03-05,08],cpu1`."""
    return re.sub(r"\[\s*(\w+)[^\]]*\]", r"\1", nodes).split(",")[0].strip()
