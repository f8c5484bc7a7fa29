"""Reads which hosts a Cluster has, and how many workers each gets. None means one for each core."""

import ipaddress
import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from rpcfast._config.checks import check_count
from rpcfast.errors import StartupError

Hosts = Mapping[str, int] | Iterable[str] | str | os.PathLike[str] | None
MOST_WORKERS = 10_000  # on one host
_LONGEST_FILE = 4 << 20
# Neither an option nor anything that a shell or srun would read as more than a name.
_NAME = re.compile(r"(?a)(?:\w[\w.+-]*@)?(?P<host>\w[\w.-]*|[0-9a-fA-F.]*:[0-9a-fA-F:.]+)")
_ENTRY = re.compile(
    r"(?P<name>\[[^]]*\]|\S*:\S*:\S*|[^\s:]+)(?:\s*:\s*(?P<count>\S*))?(?P<rest>.*)"
)
_COUNT_KEYS = "slots", "slot", "cpu", "count"  # Open MPI's synonyms
_LIMIT_KEYS = "max_slots", "max-slots"


def read_hosts(hosts: Hosts) -> dict[str, int | None]:
    found: dict[str, int | None] = {}
    if hosts is None:
        if not (allocation := slurm_allocation()):
            raise ValueError("This is no Slurm allocation, so name the hosts, as in {'a': 8}.")
        share = os.environ.get("SLURM_CPUS_PER_TASK", "").strip()
        cores = max(int(share), 1) if share.isdecimal() else 1
        found |= {name: max(1, cpus // cores) for name, cpus in allocation.items()}
    elif isinstance(hosts, str | os.PathLike):
        found |= _read_hostfile(Path(hosts).expanduser())
    elif isinstance(hosts, Mapping):
        for given, count in hosts.items():
            name, count = _host_name(given), check_count(f"The count for {given!r}", count)
            found[name] = _within_limit(name, (found.get(name) or 0) + count)
    elif isinstance(hosts, Iterable) and not isinstance(hosts, bytes):
        found |= dict.fromkeys(map(_host_name, hosts))
    else:
        raise TypeError(f"hosts must be a dict, a list or the path of a hostfile, not {hosts!r}")
    if not found:
        raise ValueError(f"There is no host in {hosts!r}.")
    return found


def _host_name(given: object) -> str:
    if not isinstance(given, str):
        raise TypeError(f"A host is given by its name, not by {given!r}")
    name = given.strip()
    name = name[1:-1] if re.fullmatch(r"\[.*:.*\]", name) else name
    found = _NAME.fullmatch(name) if len(name) < 512 else None
    if not found or (":" in name and not _is_address(found["host"])):
        raise ValueError(f"{given[:80]!r} is not a host's name or address, with an optional user@")
    return name


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _within_limit(name: str, count: int) -> int:
    if count > MOST_WORKERS:
        raise ValueError(
            f"{name!r} has more than the {MOST_WORKERS:,} workers that a host may have"
        )
    return count


def _read_hostfile(path: Path) -> dict[str, int]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_LONGEST_FILE + 1)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is no hostfile at {str(path)!r}. For hosts by name, pass a list or a dict."
        ) from None
    if len(text) > _LONGEST_FILE:
        raise ValueError(f"{path} is too large for a hostfile, at over {_LONGEST_FILE >> 20} MiB.")
    if "\0" in text:
        raise ValueError(f"{path} is not text in UTF-8. Save it so.")
    return parse_hostfile(text, str(path))


def parse_hostfile(text: str, source: str) -> dict[str, int]:
    """A line with no count stands for one worker, and the lines of one host add up."""
    counts: dict[str, int] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if entry := line.partition("#")[0].removeprefix("\ufeff").strip():  # files may be joined
            try:
                name, count = _parse_entry(entry)
                counts[name] = _within_limit(name, counts.get(name, 0) + count)
            except ValueError as error:
                raise ValueError(
                    f"Line {number} of {source}, {entry[:80]!r}, is not understood: {error}. "
                    "Write one host on each line, as in `a`, `a:4` or `a slots=4`."
                ) from None
    return counts


def _parse_entry(entry: str) -> tuple[str, int]:
    if len(entry) > 1024 or not (found := _ENTRY.fullmatch(entry)):
        raise ValueError("it does not name a host")
    name, limits = _host_name(found["name"]), []
    counts = [] if found["count"] is None else [_count(found["count"])]
    for word in re.sub(r"\s*=\s*", "=", found["rest"]).split():
        key, equals, value = word.lower().partition("=")
        if not equals or key in _COUNT_KEYS:
            counts.append(_count(value if equals else word))
        elif key in _LIMIT_KEYS:
            limits.append(_count(value))
        else:
            raise ValueError(f"{key!r} is no known setting")
    if len(counts) > 1:
        raise ValueError("it gives more than one count")
    return name, (counts or limits or [1])[0]


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise ValueError(f"{text[:80]!r} is not a count of workers")
    return int(text)


def slurm_allocation() -> dict[str, int]:
    """The nodes of the Slurm job that this process is in, if any, with the CPUs granted on each."""
    nodes = os.environ.get("SLURM_JOB_NODELIST", "").strip()
    if not nodes:
        return {}
    try:
        command = ["scontrol", "show", "hostnames", nodes]
        listed = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise StartupError(f"Cannot list the nodes of this Slurm job: {error}") from None
    granted = os.environ.get("SLURM_JOB_CPUS_PER_NODE", "")
    runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", granted)  # as in 72(x2),36
    cpus = [int(count) for count, times in runs for _ in range(int(times or 1))]
    names = listed.stdout.split()
    if listed.returncode or len(names) != len(cpus):
        raise StartupError(
            f"Cannot match this Slurm job's nodes, {nodes!r}, with SLURM_JOB_CPUS_PER_NODE, "
            f"{granted!r}. {listed.stderr}".strip()
        )
    return dict(zip(map(_host_name, names), cpus, strict=True))
