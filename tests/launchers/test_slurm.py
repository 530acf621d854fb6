"""The sbatch script, on a real Slurm whose nodes are network namespaces."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest

from tests.support import launching, netns
from tests.support.harness import read_json, wait_until
from tests.support.launching import AWKWARD, ROOT, manifest

NODES = ["n01", "n02"]
# Nothing outside the test's own hosts can reach these daemons, so they need no authentication.
SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/head.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
NodeName=n[01-02] CPUs=2 RealMemory=20000
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, text=None, **variables):
        done = subprocess.run(
            [*self.network.prefix("head"), *command],
            input=text,
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=self.environment | variables,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr + self.logs()
        return done.stdout.strip()

    def submit(self, *flags, python=sys.executable):
        script = manifest("--format=slurm", "--workers=2", *flags)
        return self.run("sbatch", "--parsable", text=script, PYTHON=str(python))

    def outcome(self, job):
        def state():
            return self.run("squeue", "--noheader", "--states=CD,F,CA", f"-j{job}", "--format=%T")

        return wait_until(state, 240, self.logs)

    def logs(self):
        return launching.logs(self.folder)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    launching.need_programs("slurmctld", "slurmd", "sbatch")
    launching.need_hosts()
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    with netns.Network(["head", *NODES]) as network, contextlib.ExitStack() as stack:
        slurm = Slurm(network, folder)
        for host in network.hosts:
            command = [*network.prefix(host), "slurmd" if host in NODES else "slurmctld", "-D"]
            log = folder / f"{host}.log"
            stack.enter_context(launching.running(command, log, env=slurm.environment))
        stack.callback(end_steps, network)
        wait_until(lambda: slurm.run("sinfo", "-h", "--format=%t %D") == "idle 2", 60, slurm.logs)
        yield slurm


def processes_on(network, host):
    namespace = os.readlink(f"{network.name(host)}/net")
    for process in psutil.process_iter(["cmdline"]):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                yield process


def end_steps(network):
    """A step leaves its daemon's process group, but not the test's namespaces."""
    for process in [p for node in NODES for p in processes_on(network, node)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.slow
def test_slurm_accepts_the_example(slurm):
    job = slurm.run("sbatch", "--parsable", "--hold", str(ROOT / "launch/slurm.sbatch"))
    fields = slurm.run("scontrol", "show", "job", job).split()
    slurm.run("scancel", job)
    assert {"JobName=fashion", "NumTasks=4", "CPUs/Task=1", "MinMemoryCPU=4G"} <= set(fields)


def test_awkward_text_reaches_python_unchanged(tmp_path):
    launching.need_programs("bash")
    srun = tmp_path / "srun"
    srun.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv))")
    srun.chmod(0o755)
    binding = "NOTE = '''" + AWKWARD + "\r\n#SBATCH --exclusive\n'''"
    flags = ['--train_dir=it\'s "$HOME" `id` é', f"--gin_bindings={binding}"]
    script = manifest("--format=slurm", "--workers=2", *flags)
    assert "\r" not in script and "\n#SBATCH --exclusive" not in script
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    received = subprocess.check_output(["bash", "-c", script], env=environment, timeout=60)
    assert set(flags) <= set(json.loads(received))


@pytest.mark.slow
def test_a_job_trains_on_two_nodes_and_a_killed_task_is_restarted(slurm):
    run = slurm.folder / "first run"
    held = launching.HeldJob(slurm.folder)
    job = slurm.submit("--train_dir=first run", *held.flags)
    wait_until(lambda: held.is_under_way(run), 240, slurm.logs)
    host, port = read_json(run / "state/tasks/ps-0.json")["cluster"].split(":")
    reached = {each: slurm.network.connects(each, host, port) for each in slurm.network.hosts}
    assert reached == {"head": False, "n01": True, "n02": True}
    tasks = processes_on(slurm.network, NODES[-1])
    next(task for task in tasks if task.info["cmdline"][1:3] == ["-m", "trainer"]).kill()
    held.release()
    assert slurm.outcome(job) == "COMPLETED", slurm.logs()
    assert "exited with 137. Restarting" in (slurm.folder / f"trainer-{job}.log").read_text()
    assert all(slurm.network.traffic(node)[0] > 10**4 for node in NODES)
    held.assert_trained(run)


def stand_in(folder, script):
    """A program for PYTHON that runs the real keeper around a shell script."""
    (folder / "task").write_text(script)
    keep = f"from trainer.launchers.keeper import keep; exit(keep(['sh', '{folder}/task']))"
    (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -c "{keep}"')
    (folder / "python").chmod(0o755)
    return folder / "python"


@pytest.mark.slow
def test_a_task_that_fails_for_good_ends_the_job(slurm, tmp_path):
    python = stand_in(tmp_path, '[ "$SLURM_PROCID" = 2 ] && exit 2; exec sleep 600')
    assert slurm.outcome(slurm.submit("--train_dir=run", python=python)) == "FAILED"


@pytest.mark.slow
def test_cancelling_leaves_every_task_time_to_save(slurm, tmp_path):
    save = f"trap '' TERM; sleep 2; touch {tmp_path}/saved$SLURM_PROCID; exit 143"
    script = f'trap "{save}" TERM; touch {tmp_path}/up$SLURM_PROCID; while :; do sleep 0.1; done'
    job = slurm.submit("--train_dir=run", python=stand_in(tmp_path, script))
    wait_until(lambda: len(list(tmp_path.glob("up*"))) == 3, 60, slurm.logs)
    slurm.run("scancel", job)
    assert slurm.outcome(job) == "CANCELLED"
    assert len(list(tmp_path.glob("saved*"))) == 3, slurm.logs()
