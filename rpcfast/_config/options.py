"""The settings of a worker, and the environment variables that give their defaults."""

import enum
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rpcfast._config.checks import as_count, as_seconds


class BackendType(enum.Enum):
    """There is one backend. It goes by the name that programs written for torch ask for."""

    TENSORPIPE = "TENSORPIPE"


def _optional(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else check(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("must be a str")
    return value.strip()


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError("must be True or False")
    return value


def _transport(value: Any) -> str:
    if _text(value).lower() not in ("auto", "tcp"):
        raise ValueError("must be 'auto' or 'tcp'")
    return _text(value).lower()


def _secret(value: Any) -> str | bytes:
    if not isinstance(value, str | bytes):
        raise TypeError("must be a str or bytes")
    if not value.strip():
        raise ValueError("must not be empty")
    return value


def split_address(text: str) -> tuple[str, int | None]:
    """Read `host`, `host:port`, `::1` or `[::1]:port`."""
    found = re.fullmatch(
        r"(?:\[([\w:.%-]+)\]|([\w.*-]+))(?::([0-9]{1,5}))?|([\w.%-]*:[\w:.%-]*)", text
    )
    if not found or (found[4] and found[4].count(":") < 2):
        raise ValueError("must be a host name or an IP address, with an optional :port")
    if found[3] and not 0 < int(found[3]) < 65536:
        raise ValueError("must have a port from 1 to 65535")
    return found[1] or found[2] or found[4], int(found[3]) if found[3] else None


def _advertised(value: Any) -> str:
    if split_address(_text(value))[0] in ("*", "0.0.0.0", "::"):
        raise ValueError("must be an address that other workers can connect to")
    return _text(value)


def _bound(value: Any) -> str:
    host, port = split_address(_text(value))
    if port is not None:
        raise ValueError("takes no port; use the port range for that")
    return host


def _init_method(value: Any) -> str:
    scheme, separator, rest = _text(value).partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in ("env", "tcp", "file") or not (rest or scheme == "env"):
        raise ValueError("must be env://, tcp://HOST:PORT or file:///PATH")
    if scheme == "tcp" and split_address(rest.partition("?")[0].rstrip("/"))[1] is None:
        raise ValueError("must have a port, as in tcp://HOST:PORT")
    return f"{scheme}://{rest}"


def _port_range(value: Any) -> tuple[int, int]:
    if isinstance(value, str):
        found = re.fullmatch(r"\s*([0-9]+)\s*(?:[-:\u2013]\s*([0-9]+)\s*)?", value)
        if not found:
            raise ValueError("must look like 40000-40100")
        value = int(found[1]), int(found[2] or found[1])
    if isinstance(value, range) and value:
        value = value[0], value[-1]
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError("must be a pair (first, last)")
    first, last = (as_count(port, 1) for port in value)
    if not first <= last < 65536:
        raise ValueError("must run upward, and end at 65535 or below")
    return first, last


def _device(value: Any) -> str:
    name = f"cuda:{value}" if isinstance(value, int) else str(value).strip().lower()
    if not re.fullmatch(r"[a-z]+(:[0-9]+)?", name):
        raise ValueError("must name devices as 0, 'cuda:0' or torch.device('cuda:0')")
    return {"cuda": "cuda:0", "cpu:0": "cpu"}.get(name, name)


def _device_maps(value: Any) -> dict[str, dict[str, str]]:
    value = {} if value is None else value
    if not isinstance(value, Mapping) or not all(isinstance(m, Mapping) for m in value.values()):
        raise TypeError("must map workers' names to {own device: its device}")
    maps = {
        _text(name): {_device(ours): _device(theirs) for ours, theirs in pairs.items()}
        for name, pairs in value.items()
    }
    if any(len(set(pairs.values())) < len(pairs) for pairs in maps.values()):
        raise ValueError("must be one to one, since results come back through the reverse map")
    return maps


def _parse_flag(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return text.lower() in ("1", "true", "yes", "on")


def _parse_seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", text):
        raise ValueError("must be a number of seconds")
    return float(text)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "num_worker_threads": partial(as_count, minimum=1),
    "rpc_timeout": as_seconds,
    "init_method": _init_method,
    "init_timeout": _optional(as_seconds),
    "device_maps": _device_maps,
    "devices": lambda value: [_device(each) for each in value or ()],
    "transport": _transport,
    "secret": _optional(_secret),
    "encrypt": _flag,
    "heartbeat_timeout": partial(as_seconds, minimum=0.1),
    "max_message_bytes": partial(as_count, minimum=1024),
    "max_pending_bytes": partial(as_count, minimum=1),
    "shared_memory_bytes": as_count,
    "polling": _flag,
    "bind_address": _optional(_bound),
    "advertise_address": _optional(_advertised),
    "port_range": _optional(_port_range),
}

# For these fields, None in the constructor means RPCFAST_<FIELD>, or else the default here.
_FROM_ENVIRONMENT: dict[str, tuple[Callable[[str], Any], Any]] = {
    "transport": (str, "auto"),
    "encrypt": (_parse_flag, True),
    "heartbeat_timeout": (_parse_seconds, 30.0),
    "polling": (_parse_flag, True),
    "init_timeout": (_parse_seconds, None),
    "bind_address": (str, None),
    "advertise_address": (str, None),
    "port_range": (str, None),
}


def _from_environment(field: str) -> Any:
    parse, default = _FROM_ENVIRONMENT[field]
    variable = f"RPCFAST_{field.upper()}"
    text = os.environ.get(variable, "").strip()
    try:
        return _CHECKS[field](parse(text)) if text else default
    except ValueError as error:
        raise ValueError(f"{variable} {error}, but is {text!r}") from None


class Options:
    """Settings for `init_rpc`. Fields can be assigned, and are checked when they are."""

    __slots__ = tuple(_CHECKS)

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        init_timeout: float | None = None,
        device_maps: Mapping[str, Mapping[Any, Any]] | None = None,
        devices: list[Any] | None = None,
        transport: str | None = None,
        secret: str | bytes | None = None,
        encrypt: bool | None = None,
        heartbeat_timeout: float | None = None,
        max_message_bytes: int = 16 << 30,
        max_pending_bytes: int = 256 << 20,
        shared_memory_bytes: int = 2 << 30,
        polling: bool | None = None,
        bind_address: str | None = None,
        advertise_address: str | None = None,
        port_range: tuple[int, int] | str | None = None,
        _transports: object = None,  # TensorPipe's, accepted and ignored
        _channels: object = None,
    ) -> None:
        given = locals()
        for field in _CHECKS:
            unset = given[field] is None and field in _FROM_ENVIRONMENT
            setattr(self, field, _from_environment(field) if unset else given[field])

    num_worker_threads: int
    rpc_timeout: float
    init_method: str
    init_timeout: float | None
    device_maps: dict[str, dict[str, str]]
    devices: list[str]
    transport: str
    secret: str | bytes | None
    encrypt: bool
    heartbeat_timeout: float
    max_message_bytes: int
    max_pending_bytes: int
    shared_memory_bytes: int
    polling: bool
    bind_address: str | None
    advertise_address: str | None
    port_range: tuple[int, int] | None

    def __setattr__(self, field: str, value: Any) -> None:
        if field not in _CHECKS:
            raise AttributeError(f"Options has no field {field!r}. It has: {', '.join(_CHECKS)}")
        try:
            checked = _CHECKS[field](value)
        except (TypeError, ValueError) as error:
            shown = "" if field == "secret" else f", but is {value!r}"
            raise type(error)(f"Options.{field} {error}{shown}") from None
        object.__setattr__(self, field, checked)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # A pickle from an older release lacks the fields that came later.
        for field, value in {"polling": True, **state[1]}.items():
            setattr(self, field, value)

    def set_device_map(self, to: str, device_map: Mapping[Any, Any]) -> None:
        """Add to the map of this worker's devices onto those of worker `to`."""
        added, known = _device_maps({to: device_map})[to], self.device_maps.get(to, {})
        for device in added.keys() & known.keys():
            if added[device] != known[device]:
                raise ValueError(f"{device} is already mapped to {known[device]} on {to!r}")
        self.device_maps = {**self.device_maps, to: known | added}

    def set_devices(self, devices: list[Any]) -> None:
        self.devices = devices

    def __repr__(self) -> str:
        shown = (f"{field}={getattr(self, field)!r}" for field in _CHECKS if field != "secret")
        return f"Options({', '.join(shown)})"
