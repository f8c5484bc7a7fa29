"""`init_rpc()` with no arguments, under real launchers and under their variables."""

import itertools
import os
import re
import socket
import sys

import pytest
from groups import Member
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
    lone_log, cluster_log = tmp_path / "without_srun.log", tmp_path / "cluster.log"
    driver = launch.write("""
        import os, rpcfast as rpc
        with rpc.Cluster() as workers:
            print("steps", *(rpc.rpc_sync(each, os.getenv, ("SLURM_STEP_ID",)) for each in workers))
    """)
    with network(1) as hosts:
        for daemon in "slurmctld", "slurmd":
            launch.command(*hosts.on(0), daemon, "-D", env=env).expect("started")
        slurm = *hosts.on(0), "env", f"SLURM_CONF={config}"
        eventually(lambda: run(*slurm, "sinfo", "-ho", "%t").strip() == "idle")
        job = "--nodes=1", f"--chdir={EXAMPLES}", f"--output={log}", EXAMPLES / "job.sbatch"
        alone = "--ntasks=2", f"--output={lone_log}", f"--wrap=python {PROGRAM}"
        cluster = "--ntasks=2", f"--output={cluster_log}", f"--wrap=python {driver}"
        for arguments in alone, job, cluster:
            launch.command(*hosts.on(0), "sbatch", *arguments, env=env).finish()
        # `sbatch --wait` backs off, and can notice the end half a minute late.
        states = *slurm, "squeue", "--states=all", "-ho", "%T"
        eventually(lambda: run(*states).split() == ["COMPLETED"] * 3, seconds=90)
    assert called(log.read_text()) == ["0", "1"]
    assert "steps 0 0" in cluster_log.read_text()
    assert called(lone_log.read_text()) == ["0"] and "put srun before" in lone_log.read_text()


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


def use(monkeypatch, variables):
    for name, value in (pair.split("=") for pair in variables.split()):
        monkeypatch.setenv(name, value)


SLURM_TASK = "SLURM_JOB_ID={job} SLURM_STEP_ID={step} SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2"
OPEN_MPI_TASK = "PMIX_NAMESPACE={job}.{step} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2"
HYDRA_TASK = "PMI_JOBID={job}.{step} PMI_RANK={rank} PMI_SIZE=2"
TASKS = pytest.mark.parametrize(
    "task", [SLURM_TASK, OPEN_MPI_TASK, HYDRA_TASK], ids=["slurm", "open_mpi", "hydra"]
)


@TASKS
def test_each_job_and_step_has_a_default_port_of_its_own(monkeypatch, task):
    def port(job, step, rank):
        use(monkeypatch, task.format(job=job, step=step, rank=rank))
        assert launchers.rank_and_size(None, None) == (rank, 2)
        return launchers.job(2, from_environment=True).port

    runs = list(itertools.product([71, 72, 73], [0, 1, 2]))
    ports = [port(*run, rank=0) for run in runs]
    assert len(set(ports)) == len(runs)
    assert ports == [port(*run, rank=1) for run in runs]


@TASKS
def test_jobs_and_steps_that_are_given_one_port_do_not_mix(launch, task):
    where = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}

    def start(job, step, rank):
        own = dict(pair.split("=") for pair in task.format(job=job, step=step, rank=rank).split())
        return Member(launch, env=where | own).begin("rpc.init_rpc()")

    first = start(71, 0, 0)
    for stranger in start(72, 0, 1), start(71, 1, 1):
        assert re.match(r"StartupError: Another job \(.*71.*\) uses", stranger.error())
    second = start(71, 0, 1)
    first.result(), second.result()
    first.reaches("worker1", second)


def test_two_runs_of_mpirun_at_once(launch):
    require("mpirun")
    program = launch.write("""
        import os, time, rpcfast as rpc
        job, rank = os.environ["JOB"], os.environ["OMPI_COMM_WORLD_RANK"]
        # The first to look for a group are rank 0 of one job and rank 1 of the other.
        while (job, rank) in [("a", "1"), ("b", "0")] and len(os.listdir("started")) < 2:
            time.sleep(0.01)
        open(f"started/{job}{rank}", "w").close()
        rpc.init_rpc()
        print("jobs:", *rpc.all_gather(job).values())
        rpc.shutdown()
    """)
    (launch.folder / "started").mkdir()
    command = "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable, program
    with network(1) as hosts:
        runs = {}
        for job in "ab":  # two that make one folder at once can trip over each other
            env = {"JOB": job, "OMPI_MCA_orte_tmpdir_base": launch.folder / job}
            runs[job] = launch.command(*hosts.on(0), *command, env=env)
        for job, each in runs.items():
            assert re.findall(r"jobs: (\w \w)", each.finish()) == [f"{job} {job}"] * 2


@pytest.mark.parametrize("step", ["", "SLURM_STEP_ID=4294967290"], ids=["sbatch", "salloc"])
def test_a_script_without_srun_is_not_task_0(monkeypatch, caplog, step):
    use(monkeypatch, f"SLURM_JOB_ID=71 SLURM_PROCID=0 SLURM_NTASKS=4 {step}")
    assert launchers.rank_and_size(None, None) == (None, None)
    assert "put srun before the command" in caplog.text


def test_hydra_inside_a_batch_script(monkeypatch):
    use(monkeypatch, "SLURM_JOB_ID=71 SLURM_PROCID=0 SLURM_NTASKS=4 PMI_RANK=2 PMI_SIZE=3")
    use(monkeypatch, "MPI_LOCALNRANKS=3")
    assert launchers.rank_and_size(None, None) == (2, 3)
    assert launchers.master_host(3) == "127.0.0.1"


def test_mpich_is_known_by_the_process_behind_its_socket(monkeypatch):
    near, far = socket.socketpair()
    with near, far:
        use(monkeypatch, f"PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_FD={near.fileno()}")
        assert launchers.job(2, from_environment=True).names == (f"MPI job {os.getpid()}",)
