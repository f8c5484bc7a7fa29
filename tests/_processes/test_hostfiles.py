"""The hosts of a Cluster, as people write them."""

import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rpcfast._processes.hosts import parse_hostfile, read_hosts
from rpcfast._processes.launcher import command_for


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1\n",
        "a:2\nb:1",
        "a\nb\na\n",
        "\ufeff# the rack\r\n\r\n  a\tslots = 2  # fast\r\nb\r\n",
        "a SLOTS=2 max_slots=8\rb max-slots=1\r",
        "a 2\nb cpu=1\n",
        "a : 1\nb\na slots=1\n",
    ],
)
def test_every_style_reads_the_same(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert read_hosts(tmp_path / "hosts") == read_hosts(f"{tmp_path}/hosts") == {"a": 2, "b": 1}


def test_addresses_and_users():
    text = "10.0.0.1:2\nfd00::1:4\n[fd00::2]:3\nme@b.example.org slots=5\n::1 slots=6"
    wanted = {"10.0.0.1": 2, "fd00::1:4": 1, "fd00::2": 3, "me@b.example.org": 5, "::1": 6}
    assert parse_hostfile(text, "hosts") == wanted


@pytest.mark.parametrize(
    "line",
    [
        *("a slots=two", "a slots=", "a:", "a:-1", "a:2.5", "a:2 slots=2", "a:2:3", "a b", "a,b"),
        *("a port=22", "slots=4", ":4", "-oProxyCommand=x", "a;b", "$(a)", "n[1-4]", "a:99999"),
    ],
)
def test_a_line_that_is_not_understood_is_named(line):
    with pytest.raises(ValueError, match=re.escape(f"Line 3 of hosts, {line!r}")):
        parse_hostfile(f"ok\r\n\r\n{line}\r\n", "hosts")


@pytest.mark.parametrize(
    ("hosts", "error", "text"),
    [
        (None, ValueError, "no Slurm allocation"),
        ({}, ValueError, "no host"),
        ({"a": "2"}, TypeError, "count for 'a' must be an int"),
        ({"-F/x": 1}, ValueError, "not a host's name"),
        (["a b"], ValueError, "not a host's name"),
        ([1], TypeError, "by its name"),
        (4, TypeError, "hosts must be"),
        ("absent", FileNotFoundError, "pass a list"),
        ("/dev/zero", ValueError, "too large"),
    ],
)
def test_bad_hosts_are_refused(hosts, error, text):
    with pytest.raises(error, match=text):
        read_hosts(hosts)


def test_a_list_means_each_core_and_slurm_a_worker_for_each_task(monkeypatch, tmp_path):
    assert read_hosts([" a", "b", "a"]) == {"a": None, "b": None}
    (tmp_path / "scontrol").write_text("#!/bin/sh\necho n1; echo n2; echo n3")
    (tmp_path / "scontrol").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-3]")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "8(x2),4")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert read_hosts(None) == {"n1": 2, "n2": 2, "n3": 1}


def test_only_ssh_gets_a_quoted_interpreter():
    assert command_for("a", None, "~/my env/python", {})[-5:-2] == ["--", "a", "~/'my env/python'"]
    assert command_for("a", ["run", "-h={host}"], "/my env", {})[:3] == ["run", "-h=a", "/my env"]


PIECES = "a|b.c|10.0.0.1|::1|[|]|:|@|-|=|#| |\t|\n|\r\n|slots|max_slots|0|4|99999|;|$|é|\x85|\ufeff"


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES.split("|")) | st.characters(), max_size=12).map("".join))
def test_any_text_gives_safe_names_or_names_a_line(text):
    try:
        counts = parse_hostfile(text, "hosts")
    except ValueError as error:
        assert re.match(r"Line \d+ of hosts, ", str(error)) and str(error).isprintable()
    else:
        assert all(re.fullmatch(r"(?a)[\w:.][\w:.@+-]*", name) for name in counts)
        again = "".join(f"{name} slots={count}\n" for name, count in counts.items())
        assert parse_hostfile(again, "hosts") == counts
