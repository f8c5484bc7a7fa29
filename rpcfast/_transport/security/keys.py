"""Finds the group's secret, and derives every credential from it."""

import hashlib
import os
import stat
from pathlib import Path

import zmq
from zmq.utils import z85

from rpcfast.errors import StartupError

SECRET_VARIABLE = "RPCFAST_SECRET"
FILE_VARIABLE = "RPCFAST_SECRET_FILE"


def find_secret(given: str | bytes | None = None) -> bytes:
    """The secret from the options, the environment or the user's file, in that order."""
    if given is not None:
        return _clean(given if isinstance(given, bytes) else os.fsencode(given), "Options.secret")
    if SECRET_VARIABLE in os.environ:
        return _clean(os.fsencode(os.environ[SECRET_VARIABLE]), SECRET_VARIABLE)
    named = os.environ.get(FILE_VARIABLE, "").strip()
    try:
        path = Path(os.path.expanduser(named)) if named else _default_file()
        return _clean(path.read_bytes(), f"{path} ({FILE_VARIABLE})" if named else str(path))
    except OSError as error:
        source = FILE_VARIABLE if named else "the default secret file"
        raise StartupError(
            f"Cannot use {source}: {error}. Mend that, or set {SECRET_VARIABLE}."
        ) from None


def secret_source(given: str | bytes | None) -> str:
    """Where `find_secret` looks, for a message."""
    if given is not None:
        return "was passed in by the program"
    if SECRET_VARIABLE in os.environ:
        return f"comes from {SECRET_VARIABLE}"
    if named := os.environ.get(FILE_VARIABLE, "").strip():
        return f"comes from {FILE_VARIABLE}, which is {named}"
    return f"comes from {_default_file()}, since {SECRET_VARIABLE} is not set"


def _clean(secret: bytes, source: str) -> bytes:
    """Drop what editors and shells add, so that the same words make the same key."""
    if secret.startswith((b"\xff\xfe", b"\xfe\xff")):
        wide = secret.startswith(b"\xff\xfe\0\0")
        text = secret.decode("utf-32" if wide else "utf-16", errors="replace")
        if "\ufffd" not in text:
            secret = text.encode()
    text = secret.decode(errors="surrogateescape").lstrip("\ufeff").strip()
    secret = "\n".join(line.strip() for line in text.splitlines()).encode(errors="surrogateescape")
    if not secret:
        raise StartupError(f"The secret in {source} is empty.")
    return secret


def _default_file() -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "rpcfast")
    if folder.parts[0] == "~":
        raise FileNotFoundError("this user has no home folder")
    path = folder / "secret"
    if not path.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"secret.{os.urandom(8).hex()}"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(os.urandom(32).hex() + "\n")
        try:
            # A link fails if the name exists, so workers that start together agree on one file.
            os.link(draft, path)
        except OSError:
            if not path.exists():
                raise
        finally:
            draft.unlink()
    if stat.S_IMODE(path.stat().st_mode) & 0o077:
        raise StartupError(f"Other users can access the secret in {path}. Run: chmod 600 {path}")
    return path


class Keys:
    def __init__(self, secret: bytes) -> None:
        if not zmq.has("curve"):
            raise StartupError(
                f"This pyzmq uses a libzmq ({zmq.zmq_version()}) that was built without CURVE, "
                "which rpcfast needs to authenticate workers, even with encrypt=False. Install "
                "pyzmq's own wheel: pip install --force-reinstall --only-binary :all: pyzmq"
            )
        self._root = hashlib.pbkdf2_hmac("sha256", secret, b"rpcfast", 10_000)
        self._server_secret = z85.encode(self._derive("server", 32))
        self._client_secret = z85.encode(self._derive("client", 32))
        self._server_public = zmq.curve_public(self._server_secret)
        self._client_public = zmq.curve_public(self._client_secret)
        self.client_key: bytes = z85.decode(self._client_public)

    def _derive(self, purpose: str, size: int) -> bytes:
        return hashlib.blake2b(purpose.encode(), key=self._root, digest_size=size).digest()

    def _client_pair(self, receiver: int) -> tuple[bytes, bytes]:
        secret = z85.encode(self._derive(f"client {receiver}", 32))
        return zmq.curve_public(secret), secret

    def client_key_for(self, receiver: int) -> bytes:
        """The public key of connections meant for one incarnation, which no other accepts."""
        return z85.decode(self._client_pair(receiver)[0])

    def password(self, receiver: int) -> bytes:
        """Opens one worker's unencrypted port, and says nothing about the secret."""
        return self._derive(f"password {receiver}", 32)

    def routing_id(self, purpose: str, sender: int, receiver: int) -> bytes:
        """The routing id of one connection. Only a holder of the secret can work it out."""
        # libzmq reserves ids that begin with a zero byte.
        return b"r" + self._derive(f"{purpose} {sender} {receiver}", 15)

    def server_options(self, encrypt: bool) -> list[tuple[int, int | bytes]]:
        mechanism: list[tuple[int, int | bytes]] = (
            [(zmq.CURVE_SECRETKEY, self._server_secret), (zmq.CURVE_SERVER, 1)]
            if encrypt
            else [(zmq.PLAIN_SERVER, 1)]
        )
        return [(zmq.ZAP_DOMAIN, b"rpcfast"), *mechanism]

    def curve_client_options(self, receiver: int | None = None) -> list[tuple[int, int | bytes]]:
        """With no receiver, they suit the rendezvous port, whoever holds it."""
        if receiver is None:
            public, secret = self._client_public, self._client_secret
        else:
            public, secret = self._client_pair(receiver)
        return [
            (zmq.CURVE_SERVERKEY, self._server_public),
            (zmq.CURVE_PUBLICKEY, public),
            (zmq.CURVE_SECRETKEY, secret),
        ]

    def plain_client_options(self, receiver: int) -> list[tuple[int, int | bytes]]:
        return [(zmq.PLAIN_USERNAME, b"rpcfast"), (zmq.PLAIN_PASSWORD, self.password(receiver))]
