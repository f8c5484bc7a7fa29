"""Where the secret comes from, and what happens without it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from groups import Member, local_url

import rpcfast as rpc
from rpcfast._transport.security.keys import find_secret


@pytest.fixture
def home(monkeypatch, tmp_path):
    monkeypatch.delenv("RPCFAST_SECRET")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \xa0\r\n\r\n"])
def test_a_file_works_however_it_was_saved(monkeypatch, home, encoding, ending):
    (home / "key").write_bytes(f"s\xe9same{ending}".encode(encoding))
    monkeypatch.setenv("RPCFAST_SECRET_FILE", f" {home}/key ")
    assert find_secret() == find_secret("s\xe9same") == "s\xe9same".encode()


def test_the_default_file_is_made_once_and_kept_private(home):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(find_secret, [None] * 8))) == 1
    path = home / "rpcfast" / "secret"
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    with pytest.raises(rpc.StartupError, match="chmod 600"):
        find_secret()


def test_a_missing_file_names_its_variable(monkeypatch, home):
    monkeypatch.setenv("RPCFAST_SECRET_FILE", str(home / "absent"))
    with pytest.raises(rpc.StartupError, match="RPCFAST_SECRET_FILE"):
        find_secret()


def test_a_worker_without_the_secret_is_told_so(launch, tmp_path):
    url, member = local_url(), Member(launch)
    stranger = Member(launch, env={"RPCFAST_SECRET": None, "XDG_CONFIG_HOME": tmp_path})
    member.join(url, "w0").result()
    assert "RPCFAST_SECRET is not set" in stranger.join(url).error()
    member.sees("w0")
