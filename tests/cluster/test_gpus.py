"""Devices, memory and placement on pretend GPUs. A step aborts at its first matrix product."""

import collections
import os
import re
import shutil
import sys

import pytest

import trainer
from tests.support import harness, jobs, launching, pretend_cuda
from tests.support.pretend_cuda.command import Command, fork_server
from trainer.cluster import gpus

THIRD, MOST = pytest.approx(16 / 3, abs=0.1), pytest.approx(14.5, abs=1)
PLACED = r"(?m)^(\S+): \((\w+)\): /job:(\w+)/replica:0/task:\d+/device:(\w+:\d+)$"
LOGGED = jobs.flags(
    optimizer="@Momentum()",
    Momentum__clip_norm=1,
    Devices__log_device_placement=True,
    Devices__allow_soft_placement=False,
)
FROM_PYTHON = """
import sys, tensorflow as tf, trainer
from tests.support import jobs
if sys.argv[1] == "late":
    tf.constant(1)
devices = trainer.Devices(visible_device_list=1, gpu_memory_fraction="1/3")
jobs.train("run", devices=devices)
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    launching.need_programs("gcc")
    pretend_cuda.build(folder := tmp_path_factory.mktemp("cuda"))
    return folder


@pytest.fixture(scope="module")
def forks(libraries):
    with fork_server(libraries) as ask:
        yield ask


class Machine:
    """Starts programs with the pretend libraries, and tells what each took of each GPU."""

    def __init__(self, shell, libraries, forks):
        self._shell, self._libraries, self._forks = shell, libraries, forks
        self._usage, self.log = shell.folder / "gpus.txt", shell.folder / "program.log"

    def _variables(self, count):
        return {"PRETEND_LOG": str(self._usage), "PRETEND_GPUS": str(count)}

    def python(self, *arguments):
        env = os.environ | self._variables(2) | {"LD_LIBRARY_PATH": str(self._libraries)}
        command = [sys.executable, *arguments]
        started = launching.running(command, self.log, env=env, cwd=self._shell.folder)
        return self._shell.enter_context(started)

    def start(self, *arguments, count=2, **variables):
        variables |= self._shell.environment | self._variables(count)
        arguments = [*arguments, "--train_dir=run"]
        command = Command(self._forks, arguments, variables, self._shell.folder, self.log)
        self._shell.callback(command.kill)
        return command

    def usage(self):
        return pretend_cuda.usage(self._usage)

    def wait_for(self, usage):
        """A GPU's memory is taken when the first batch is sent there."""
        harness.wait_until(lambda: self.usage() == usage, 120, lambda: str(self.usage()))


@pytest.fixture
def machine(shell, libraries, forks):
    return Machine(shell, libraries, forks)


def placement(log):
    """For each type of op, the names of those on each device, such as "GPU:0" or "ps CPU:0"."""
    found = collections.defaultdict(lambda: collections.defaultdict(set))
    for name, kind, job, device in re.findall(PLACED, log.read_text(errors="replace")):
        found[kind]["ps " * (job == "ps") + device].add(name)
    assert found["MatMul"], log.read_text(errors="replace")[-3000:]
    return found


def assert_dense_work_is_on(towers, placed):
    for kind in ("MatMul", "Unstage", "TanhGrad"):
        assert set(placed[kind]) == towers, kind
    # Each tower cuts the two dense variables from the packed weights for itself.
    assert all(len(placed["Slice"][tower]) >= 2 for tower in towers)
    on_gpus = {name for tower in towers for name in placed["VarHandleOp"][tower]}
    assert not [name for name in on_gpus if "snapshot" in name]


@pytest.mark.slow
def test_one_process_takes_a_share_of_one_gpu_and_works_there(machine):
    devices = ["--gin.Devices.visible_device_list=1", "--gin.Devices.gpu_memory_fraction=1/3"]
    job = machine.start(*LOGGED, *devices)
    job.wait(240)
    placed = placement(machine.log)
    assert machine.usage() == {job.pid: {1: THIRD}}
    assert_dense_work_is_on({"GPU:0"}, placed)
    for kind in ("ResourceApplyMomentum", "ResourceGather", "ResourceScatterUpdate"):
        assert set(placed[kind]) == {"GPU:0"}, kind


@pytest.mark.parametrize("mode", ["allreduce", "sync", "async"])
@pytest.mark.slow
def test_towers_sum_on_a_gpu_and_a_big_table_stays_on_a_host(shell, machine, mode):
    cluster = ["launch", "--workers=2", "--max_restarts=0", f"--gin.Trainer.mode={mode}"]
    # Off the master a step would abort too, and might end the job before the master had placed.
    cluster += [
        "--gin.worker/Devices.device_count={'GPU': 0}",
        "--gin.master/Devices.device_count={}",
    ]
    big = "--gin.Witness.rows=17000000"
    machine.start(*cluster, *LOGGED, big, count=4).wait(400)
    placed = placement(shell.train_dir / "logs/worker-0.log")
    assert list(machine.usage().values()) == [{0: MOST, 2: MOST}]
    assert_dense_work_is_on({"GPU:0", "GPU:1"}, placed)
    on_ps = mode in ("sync", "async")
    assert set(placed["ResourceApplyMomentum"]) == {"ps CPU:0" if on_ps else "GPU:0"}
    for kind in ("ResourceGather", "ResourceScatterUpdate"):
        assert set(placed[kind]) == {"ps CPU:0" if on_ps else "CPU:0"}, kind
    # The first GPU adds up the towers' losses and gradients.
    assert len(placed["AddV2"]["GPU:0"]) >= len(placed["AddV2"]["GPU:1"]) + 2


@pytest.mark.slow
def test_launch_deals_out_the_gpus_that_are_visible(shell, machine):
    waiting = jobs.flags(hooks="[@Stuck()]", eval_data="@Rows()")
    machine.start(
        "launch", "--workers=3", "--evaluator", *waiting, count=4, CUDA_VISIBLE_DEVICES="3,1"
    )
    tasks = ["worker-0", "worker-1", "worker-2", "ps-0", "evaluator-0"]
    harness.wait_until(lambda: all(shell.beat(t).get("serving") for t in tasks), 240, shell.logs)
    half = pytest.approx(7.2, abs=0.1)
    expected = {"worker-0": {3: half}, "worker-1": {1: MOST}, "worker-2": {3: half}}
    machine.wait_for({shell.pids()[task]: taken for task, taken in expected.items()})


@pytest.mark.parametrize(
    ("settings", "workers", "shares"),
    [
        ({}, 2, [("0,2", 0), ("1,3", 0)]),
        ({"visible_device_list": "3,1,2"}, 2, [("3,2", 0), ("1", 0)]),
        ({"visible_device_list": 2, "gpu_memory_fraction": 0.25}, 2, [("2", 0.25)] * 2),
        ({"device_count": {"GPU": 1}}, 2, [("0", 0.45)] * 2),
        ({"device_count": {"GPU": 0}}, 2, [("", 0)] * 2),
    ],
)
def test_dealing_stays_within_the_settings(monkeypatch, settings, workers, shares):
    monkeypatch.setattr(gpus, "present", lambda: 4)
    configs = [trainer.Devices(**settings).config_for("worker", 1) for _ in range(workers)]
    for index, config in enumerate(configs):
        gpus.deal(config, index, workers)
    found = [config.gpu_options for config in configs]
    assert [(o.visible_device_list, o.per_process_gpu_memory_fraction) for o in found] == shares


def test_workers_that_share_a_gpu_cannot_take_more_than_all_of_it(monkeypatch):
    monkeypatch.setattr(gpus, "present", lambda: 1)
    config = trainer.Devices(gpu_memory_fraction="1/3").config_for("worker", 1)
    gpus.deal(config, 0, 3)
    assert config.gpu_options.per_process_gpu_memory_fraction == pytest.approx(1 / 3)
    with pytest.raises(trainer.ConfigError, match=r"4 workers share GPU 0\. Give at most '1/4'"):
        gpus.deal(config, 0, 4)


@pytest.mark.slow
def test_tasks_started_by_hand_take_what_their_roles_are_given(shell, machine):
    roles = ["--gin.master/Devices.visible_device_list=1", "--gin.Devices.gpu_memory_fraction=1/3"]
    tasks = shell.cluster(1, 1)
    master, _ = (
        machine.start(*task, *jobs.flags(hooks="[@Stuck()]"), *roles) for task in tasks.values()
    )
    harness.wait_until(lambda: all(shell.beat(t).get("serving") for t in tasks), 240, shell.logs)
    machine.wait_for({master.pid: {1: THIRD}})


@pytest.mark.slow
def test_a_job_on_the_cpu_touches_no_gpu(machine):
    flags = jobs.flags(Devices__device_count={"GPU": 0}, eval_data="@Rows()", export=True)
    assert machine.start(*flags).wait(240) == 0, machine.log.read_text()
    assert machine.usage() == {}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with harness.Shell(tmp_path_factory.mktemp("finished")) as shell:
        shell.run(*jobs.flags(eval_data="@Rows()", export=True, Devices__gpu_memory_fraction="1/3"))
        return shell.train_dir


@pytest.mark.parametrize("command", ["evaluate", "export", "predict"])
@pytest.mark.slow
def test_a_command_touches_a_gpu_only_when_asked(shell, machine, finished, command):
    shutil.copytree(finished, shell.train_dir)
    (shell.folder / "rows.jsonl").write_text('{"x": [1, 2, 3, 4], "row": 0}\n')
    arguments = [command, *["--input=rows.jsonl"] * (command == "predict")]
    assert machine.start(*arguments).wait(240) == 0, machine.log.read_text()
    assert machine.usage() == {}
    asked = machine.start(*arguments, "--gin.Devices.visible_device_list=1")
    asked.wait(240)
    # An export computes nothing, so it never asks for its memory.
    assert machine.usage() == {asked.pid: {1: 0 if command == "export" else THIRD}}


@pytest.mark.slow
def test_from_python_the_settings_hold_or_it_says_why_they_cannot(machine):
    early = machine.python("-c", FROM_PYTHON, "early")
    early.wait(240)
    assert machine.usage() == {early.pid: {1: THIRD}}
    assert machine.python("-c", FROM_PYTHON, "late").wait(240) == 1
    assert "already given the GPUs to TensorFlow" in machine.log.read_text()
