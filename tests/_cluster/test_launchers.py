"""`init_rpc()` with no arguments, under real launchers and under their variables."""

import os
import re
import socket
import sys

import pytest
from hosts import network, require, run
from support import TESTS, eventually, free_port

from rpcfast._cluster import launchers

EXAMPLES = TESTS.parent / "examples" / "cluster"
PROGRAM = EXAMPLES / "roll_call.py"


def called(output):
    return re.findall(r"worker(\d) is on", output)


def test_torchrun(launch):
    pytest.importorskip("torch")
    where = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *where, PROGRAM
    with network(1) as hosts:  # torch's store listens on every interface
        assert called(launch.command(*hosts.on(0), *command).finish(seconds=90)) == ["0", "1"]


def test_mpirun(launch):
    require("mpirun")
    command = "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3, sys.executable, PROGRAM
    with network(1) as hosts:
        assert called(launch.command(*hosts.on(0), *command).finish()) == ["0", "1", "2"]


def test_slurm(launch, tmp_path):
    require("slurmctld", "slurmd", "sbatch")
    node, config = socket.gethostname().split(".")[0], tmp_path / "slurm.conf"
    settings = f"""ClusterName=test SlurmctldHost={node}(127.0.0.1) SlurmUser=root
        AuthType=auth/none CredType=cred/none ProctrackType=proctrack/pgid MpiDefault=none
        StateSaveLocation={tmp_path} SlurmdSpoolDir={tmp_path} SlurmctldPidFile={tmp_path}/c.pid
        SlurmdPidFile={tmp_path}/d.pid SlurmdParameters=config_overrides MailProg=/bin/true
        SchedulerParameters=batch_sched_delay=0"""
    nodes = f"NodeName={node} NodeAddr=127.0.0.1 CPUs=2", "PartitionName=all Nodes=ALL Default=YES"
    config.write_text("\n".join([*settings.split(), *nodes, ""]))
    # Under version 2, slurmd would ask the machine's systemd for a scope.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    env, log = {"SLURM_CONF": config, "PATH": path}, tmp_path / "job.log"
    with network(1) as hosts:
        for daemon in "slurmctld", "slurmd":
            launch.command(*hosts.on(0), daemon, "-D", env=env).expect("started")
        states = *hosts.on(0), "env", f"SLURM_CONF={config}", "sinfo", "-ho", "%t"
        eventually(lambda: run(*states).strip() == "idle")
        job = "--nodes=1", f"--chdir={EXAMPLES}", f"--output={log}", EXAMPLES / "job.sbatch"
        launch.command(*hosts.on(0), "sbatch", "--wait", *job, env=env).finish()
    assert called(log.read_text()) == ["0", "1"]


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        ("RANK=1 WORLD_SIZE=4 MASTER_ADDR=[::1] SLURM_PROCID=0 SLURM_NTASKS=2", "::1"),
        ("SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_NODELIST=gpu[03-05,08],cpu1", "gpu03"),
        ("RANK=1 SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_NODELIST=a,b", "a"),
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=0 "
            "SLURM_STEP_NODELIST=n2 SLURM_JOB_NODELIST=n[1-2]",
            "n1",
        ),
        ("JOB_COMPLETION_INDEX=1 WORLD_SIZE=4 MASTER_ADDR=job-0.job", "job-0.job"),
    ],
)
def test_variables_with_stray_spaces(monkeypatch, variables, host):
    for name, value in (pair.split("=") for pair in variables.split()):
        monkeypatch.setenv(name, f" {value}\r\n")
    assert launchers.rank_and_size(None, None) == (1, 4)
    assert launchers.master_host(4) == host
