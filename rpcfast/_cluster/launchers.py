"""Reads a worker's rank, the world size, the group's address and the job from its launcher."""

import logging
import os
import re
import socket
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from rpcfast._cluster import tuning
from rpcfast._config.options import split_address
from rpcfast._config.worker_info import FIRST_CLIENT_RANK

log = logging.getLogger("rpcfast")
DEFAULT_PORT = 29500
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's ids for the batch script, salloc's shell and the like


class _LauncherVariables(NamedTuple):
    rank: str
    sizes: tuple[str, ...]

    def size(self) -> str:
        return next(filter(None, map(_text, self.sizes)), "")


_GENERIC = _LauncherVariables("RANK", ("WORLD_SIZE",))
_OPEN_MPI = _LauncherVariables("OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",))
_HYDRA = _LauncherVariables("PMI_RANK", ("PMI_SIZE",))  # the mpiexec of MPICH and Intel MPI
_SLURM = _LauncherVariables(
    "SLURM_PROCID", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
)
_KUBERNETES = _LauncherVariables("JOB_COMPLETION_INDEX", ("WORLD_SIZE",))


class JobIdentity(NamedTuple):
    """Which run of a launcher a group belongs to. With no names, that is not known."""

    names: tuple[str, ...] = ()  # outermost first, such as ("Slurm job 71", "step 0")
    port: int = DEFAULT_PORT  # for when MASTER_PORT is not set

    def excludes(self, names: Sequence[str]) -> bool:
        """A process that knows less of its job, such as one started by hand, is not excluded."""
        return any(ours != theirs for ours, theirs in zip(self.names, names, strict=False))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str, minimum: int, maximum: int = FIRST_CLIENT_RANK - 1) -> int | None:
    text = _text(variable)
    if not text:
        return None
    if not re.fullmatch(r"[0-9]+", text) or not minimum <= int(text) <= maximum:
        raise ValueError(
            f"{variable} must be a whole number from {minimum} to {maximum}, but is {text!r}"
        )
    return int(text)


def _slurm_id(*variables: str) -> int | None:
    text = next(filter(None, map(_text, variables)), "")
    return int(text) if re.fullmatch(r"[0-9]+", text) else None


def _slurm_job_id() -> int | None:
    return _slurm_id("SLURM_JOB_ID", "SLURM_JOBID")


def _slurm_step_id() -> int | None:
    return _slurm_id("SLURM_STEP_ID", "SLURM_STEPID")


def _lacks_srun() -> bool:
    """Slurm gives a batch script, and salloc's shell, the variables of task 0 of the whole job."""
    if _slurm_job_id() is None or _text(_SLURM.rank) != "0":
        return False
    if (step := _slurm_step_id()) is not None:
        return step >= _FIRST_SPECIAL_STEP
    return not (_text("SLURM_STEP_NUM_TASKS") or _text("SLURM_STEP_NODELIST"))


def _launchers() -> list[_LauncherVariables]:
    """Those that started this process, innermost first: torchrun may run under mpirun, say."""
    found = [_GENERIC, _OPEN_MPI, _HYDRA, _SLURM, _KUBERNETES]
    if _lacks_srun():
        found.remove(_SLURM)
    elif _HYDRA.size() == _text("SLURM_STEP_NUM_TASKS") and _text("PMI_RANK") == _text(_SLURM.rank):
        found.remove(_HYDRA)  # srun speaks PMI too
    return [launcher for launcher in found if _text(launcher.rank)]


def rank_and_size(rank: int | None, size: int | None) -> tuple[int | None, int | None]:
    """Fill in what the program left out."""
    launchers = _launchers()
    innermost = launchers[0] if launchers else _GENERIC
    rank_source, size_source = "rank", "world_size"
    if rank is None:
        rank, rank_source = _number(innermost.rank, 0), innermost.rank
    if size is None:
        # A wrapper script may have copied the launcher's rank into RANK, but not its size.
        agreeing = [each.sizes for each in launchers if _text(each.rank) == str(rank)]
        candidates = innermost.sizes + sum(agreeing if rank_source == "RANK" else [], ())
        size_source = next(filter(_text, candidates), "WORLD_SIZE")
        size = _number(size_source, 1)
    if size is None and rank is None and _lacks_srun() and _SLURM.size() not in ("", "1"):
        log.warning(
            "This Slurm job has %s tasks, but srun did not start this process, so it does not "
            "wait for them. To run it as those tasks, put srun before the command.",
            _SLURM.size(),
        )
    if size is not None and rank is None:
        if size > 1:
            raise ValueError(f"A group of {size} needs ranks. Pass rank=, or set RANK.")
        rank = 0
    if size is not None and rank is not None and rank >= size:
        raise ValueError(f"{rank_source} is {rank}, but must be below {size_source}, {size}")
    return rank, size


def job(size: int | None, from_environment: bool) -> JobIdentity:
    """The run of a launcher whose tasks are exactly this group.

    Any other group may span steps and jobs on purpose. It belongs to the Slurm job only if it
    takes its address from that job, which `from_environment` allows.
    """
    for launcher in _launchers():
        if size is None or launcher.size() != str(size):
            continue
        if launcher == _SLURM:
            return _slurm_job(_slurm_step_id())
        if launcher in (_OPEN_MPI, _HYDRA):
            names = _slurm_job(None).names
            if run := _open_mpi_run() if launcher == _OPEN_MPI else _hydra_run(size):
                names += (f"MPI job {run}",)
                return JobIdentity(names, _port_for(zlib.crc32(ascii(names).encode())))
            return _slurm_job(None)
    return _slurm_job(None) if from_environment and not _text("MASTER_ADDR") else JobIdentity()


def _port_for(number: int) -> int:
    return 20000 + number % 10000


def _slurm_job(step: int | None) -> JobIdentity:
    job_id = _slurm_job_id()
    if job_id is None:
        return JobIdentity()
    if step is None:
        return JobIdentity((f"Slurm job {job_id}",), _port_for(job_id))
    # Jobs with neighbouring ids often share a node, so their steps are spread far apart.
    return JobIdentity(
        (f"Slurm job {job_id}", f"step {step}"), _port_for(job_id + 1009 * (step + 1))
    )


def _open_mpi_run() -> str:
    return _text("PMIX_NAMESPACE") or _text("OMPI_MCA_ess_base_jobid")


def _hydra_run(size: int) -> str:
    if named := _text("PMI_JOBID") or _text("PMI_KVSNAME") or _text("I_MPI_HYDRA_UUID"):
        return named
    if _text("MPI_LOCALNRANKS") != str(size) or not hasattr(socket, "SO_PEERCRED"):
        return ""
    # MPICH names its run in no variable. On one node, one proxy is behind each task's PMI socket.
    try:
        with socket.fromfd(int(_text("PMI_FD")), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
            credentials = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except (OSError, ValueError, OverflowError):  # a child of a task has only the variable
        return ""
    return str(struct.unpack("iII", credentials)[0] or "")


def monitored_addresses() -> list[tuple[str, int, JobIdentity]]:
    """The hosts, ports and jobs that `env://` may stand for in a process that is no member."""
    launched = [_number(each.sizes[0], 1) for each in _launchers() if each != _GENERIC]
    found = []
    for size in *launched, None:
        own = job(size, from_environment=True)
        try:
            found.append((master_host(size), given_port() or own.port, own))
        except ValueError:
            if size is None:
                raise
    host, _, outer = found[-1]
    # Each step has a port of its own, and one that runs on a single node listens on loopback.
    hosts = [host] if _text("MASTER_ADDR") else ["127.0.0.1", host]
    end = _slurm_step_id() or 0
    end = end if 0 < end < _FIRST_SPECIAL_STEP else tuning.MONITORED_STEPS
    steps = range(end)[::-1][: tuning.MONITORED_STEPS]
    for port in *(_slurm_job(step).port for step in steps), _slurm_job(None).port, DEFAULT_PORT:
        found += [(each, given_port() or port, outer) for each in hosts]
    return list(dict.fromkeys(found))


def given_port() -> int | None:
    return _number("MASTER_PORT", 1, 65535)


def master_host(size: int | None) -> str:
    """The host that `env://` stands for."""
    if text := _text("MASTER_ADDR"):
        try:
            host, extra_port = split_address(text)
        except ValueError:
            host, extra_port = "", None
        if not host or extra_port:
            raise ValueError(
                f"MASTER_ADDR must be a host name or an IP address with no port, but is {text!r}"
            )
        return host
    if str(size) in (_text("OMPI_COMM_WORLD_LOCAL_SIZE"), _text("MPI_LOCALNRANKS")):
        return "127.0.0.1"
    # mpirun starts its daemons in a step of their own, which may leave out the first node.
    step = [] if {_OPEN_MPI, _HYDRA} & set(_launchers()) else ["SLURM_STEP_NODELIST"]
    for variable in *step, "SLURM_JOB_NODELIST", "SLURM_NODELIST":
        if nodes := _text(variable):
            several = "," in nodes or "[" in nodes
            # Other steps of the job may join an elastic group from other nodes.
            return _first_node(nodes) if several or size is None else "127.0.0.1"
    if size is None or size == 1:
        return "127.0.0.1"
    raise ValueError("Set MASTER_ADDR to the host of rank 0, or pass an init_method.")


def _first_node(nodes: str) -> str:
    """The first name in a Slurm host list such as `gpu[03-05,08],cpu1`."""
    return re.sub(r"\[\s*(\w+)[^\]]*\]", r"\1", nodes).split(",")[0].strip()
