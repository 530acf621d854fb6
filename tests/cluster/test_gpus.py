"""Devices, memory and placement on pretend GPUs, which do no arithmetic."""

import collections
import os
import re
import sys

import pytest

from tests.support import harness, jobs, launching, pretend_cuda

THIRD, ALL = pytest.approx(16 / 3, abs=0.1), pytest.approx(14.5, abs=1)
BIG = ["--gin.Witness.rows=20000000"]


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    launching.need_programs("gcc", "strings")
    pretend_cuda.build(folder := tmp_path_factory.mktemp("cuda"))
    return folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with harness.Shell(tmp_path_factory.mktemp("finished")) as shell:
        settings = {"eval_data": "@Rows()", "export": True, "Devices__gpu_memory_fraction": "1/3"}
        shell.run(*jobs.flags(**settings))
        return shell.train_dir


class Machine:
    """Starts programs anew, since the libraries must be there when TensorFlow loads."""

    def __init__(self, shell, libraries):
        self._shell, self._log = shell, shell.folder / "gpus.txt"
        self._environment = {"LD_LIBRARY_PATH": str(libraries), "PRETEND_LOG": str(self._log)}

    def python(self, *arguments, gpus=2, **variables):
        log = self._shell.folder / "program.log"
        env = os.environ | self._environment | {"PRETEND_GPUS": str(gpus), **variables}
        command = [sys.executable, *map(str, arguments)]
        return self._shell.enter_context(
            launching.running(command, log, env=env, cwd=self._shell.folder)
        )

    def start(self, *arguments, **options):
        return self.python(
            "-m", "trainer", *arguments, f"--train_dir={self._shell.train_dir}", **options
        )

    def usage(self):
        return pretend_cuda.usage(self._log)

    def settled(self, task=None):
        """The placement, once it has been logged for the step, whose last ops release a lock."""
        harness.wait_until(lambda: "Unstage" in self.text(task), 240, self._shell.logs)
        return self.placement(task)

    def text(self, task):
        path = (
            self._shell.train_dir / "logs" / f"{task}.log"
            if task
            else self._shell.folder / "program.log"
        )
        return path.read_text(errors="replace") if path.exists() else ""

    def placement(self, task=None):
        """For each type of op: the names of those on each device, such as "GPU:0" or "ps CPU:0"."""
        found = collections.defaultdict(lambda: collections.defaultdict(set))
        for name, kind, job, device in re.findall(_PLACED, self.text(task)):
            found[kind]["ps " * (job == "ps") + device].add(name)
        return found


_PLACED = r"(?m)^(\S+): \((\w+)\): /job:(\w+)/replica:0/task:\d+/device:(\w+:\d+)$"
LOGGED = jobs.flags(epochs=10**6, optimizer="@Momentum()", Devices__log_device_placement=True)


@pytest.fixture
def machine(shell, libraries):
    return Machine(shell, libraries)


def test_one_process_takes_its_share_of_its_gpu_and_keeps_dense_work_there(machine):
    devices = ["--gin.Devices.visible_device_list='1'", "--gin.Devices.gpu_memory_fraction=1/3"]
    job = machine.start(*LOGGED, *devices, "--gin.Devices.allow_soft_placement=False")
    placed = machine.settled(None)
    assert machine.usage() == {job.pid: {1: THIRD}}
    for kind in ("MatMul", "Slice", "ResourceApplyMomentum", "ResourceScatterUpdate", "Unstage"):
        assert set(placed[kind]) - {"CPU:0"} == {"GPU:0"}, kind
    assert_dense_work_is_on_gpus(placed)
    assert all("snapshot" not in name for name in placed["VarHandleOp"]["GPU:0"])


def assert_dense_work_is_on_gpus(placed):
    assert "CPU:0" not in placed["MatMul"] and "CPU:0" not in placed["Unstage"]


def test_towers_sum_on_a_gpu_and_a_big_table_stays_on_the_host(machine):
    job = machine.start(*LOGGED, *BIG)
    placed = machine.settled(None)
    assert machine.usage() == {job.pid: {0: ALL, 1: ALL}}
    assert set(placed["MatMul"]) == set(placed["Unstage"]) == {"GPU:0", "GPU:1"}
    assert set(placed["ResourceApplyMomentum"]) == {"GPU:0"}
    assert set(placed["ResourceGather"]) == set(placed["ResourceScatterUpdate"]) == {"CPU:0"}
