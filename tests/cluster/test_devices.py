"""Devices, and the ConfigProto that each role gets."""

import os

import psutil
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs
from trainer.base.cpus import available_cpus
from trainer.cluster import gpus
from trainer.config.device_settings import devices_outside_the_job
from trainer.config.text import ConfigText

CLUSTER = {"chief": ["a:1"], "worker": ["b:1"], "ps": ["c:1"]}


def config(job="worker", cluster=CLUSTER, **settings):
    job_settings = {"model": jobs.Witness(), "train_data": jobs.Rows(), "eval_data": jobs.Rows()}
    devices, spec = trainer.Devices(**settings), tf.train.ClusterSpec(cluster)
    return trainer.Trainer(
        spec, trainer.TaskSpec(job), "unused", devices=devices, **job_settings
    ).config


def test_every_setting_reaches_the_proto(tmp_path):
    path = tmp_path / "devices.json"
    path.write_text('{"allow_growth": true, "intra_op_threads": 7}', "utf-8-sig")
    found = config(
        gpu_memory_fraction="1/4",
        visible_device_list=[0, 2],
        allocator_type="BFC",
        force_gpu_compatible=True,
        allow_soft_placement=False,
        log_device_placement=True,
        intra_op_threads=3,
        inter_op_threads=5,
        xla=True,
        layout_optimizer=False,
        config_proto="gpu_options { polling_active_delay_usecs: 9 }",
        json_file=path,
    )
    gpu, graph = found.gpu_options, found.graph_options
    assert (gpu.per_process_gpu_memory_fraction, gpu.visible_device_list) == (0.25, "0,2")
    assert (gpu.allocator_type, gpu.polling_active_delay_usecs) == ("BFC", 9)
    assert gpu.allow_growth and gpu.force_gpu_compatible
    assert found.log_device_placement and not found.allow_soft_placement
    assert (found.intra_op_parallelism_threads, found.inter_op_parallelism_threads) == (3, 5)
    assert graph.optimizer_options.global_jit_level == graph.optimizer_options.ON_1
    assert graph.rewrite_options.layout_optimizer == graph.rewrite_options.OFF
    assert not os.path.exists("unused")


def test_only_workers_take_a_gpu():
    found = [config(job).device_count.get("GPU") for job in ("chief", "worker", "ps", "evaluator")]
    assert found == [None, None, 0, 0]


def test_local_tasks_share_the_cpus(monkeypatch):
    monkeypatch.setattr("trainer.devices.available_cpus", lambda: 12)
    local = {"worker": ["localhost:1", "127.0.0.1:2"], "ps": ["localhost:3"]}
    assert config(cluster=local).intra_op_parallelism_threads == 4
    assert config().intra_op_parallelism_threads == 12


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "250000 100000"},
        {"cpu.max": "max 100000", "pod/cpu.max": "300000 100000"},
        {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
    ],
)
def test_a_quota_caps_the_cpus(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": "0::/pod/task"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cpus(str(tmp_path)) == 3


@pytest.mark.parametrize("job", ["chief", "worker", "ps", "evaluator"])
@pytest.mark.parametrize("masters", [{"master": ["d:1"]}, {"chief": ["a:1", "d:1"]}])
def test_every_role_refuses_two_masters(job, masters):
    with pytest.raises(trainer.ConfigError, match="exactly one master"):
        config(job, {**CLUSTER, **masters})


def test_require_gpu_fails_clearly_with_none(shell):
    flags = jobs.flags(Devices__require_gpu=True)
    assert "sees no GPU" in shell.refused(*flags, env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_gpu_that_is_named_must_be_there_to_train(monkeypatch):
    monkeypatch.setattr(gpus, "present", lambda: 0)
    named = trainer.Devices().changed({"visible_device_list": 0})
    with pytest.raises(trainer.ConfigError, match="names GPU 0, but this machine has 0"):
        gpus.chosen(named.config_for("worker", 1))
    assert gpus.chosen(named.changed({"device_count": {"GPU": 0}}).config_for("worker", 1)) == []


def outside_the_job(tmp_path, saved, *given):
    """The GPUs of a command that works on a run with this config.gin."""
    path = tmp_path / "config.gin"
    path.write_text(saved)
    devices = devices_outside_the_job(ConfigText([str(path)], given), str(path))
    return gpus.chosen(devices.config_for("worker", 1))


@pytest.mark.parametrize("scope", ["", "evaluator/"])
def test_a_gpu_that_the_run_named_need_not_be_there_to_score(tmp_path, monkeypatch, scope):
    monkeypatch.setattr(gpus, "present", lambda: 0)
    assert outside_the_job(tmp_path, f"{scope}Devices.visible_device_list = 0") == []


def test_a_gpu_that_the_runs_device_count_rules_out_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "present", lambda: 1)
    saved, named = "Devices.device_count = {'GPU': 0}", "Devices.visible_device_list = 0"
    with pytest.raises(trainer.ConfigError, match="cannot take effect"):
        outside_the_job(tmp_path, saved, named)
    assert outside_the_job(tmp_path, saved, named, "Devices.device_count = {}") == [0]


def test_a_command_refuses_a_gpu_that_it_is_given_and_that_is_not_there(shell):
    shell.run(*jobs.flags(eval_data="@Rows()", export=True))
    for command in ("evaluate", "export", "predict"):
        flag, hidden = "--gin.Devices.visible_device_list=0", {"CUDA_VISIBLE_DEVICES": ""}
        assert "names GPU 0, but this machine has 0" in shell.refused(command, flag, env=hidden)


def test_a_gpu_setting_for_ps_tasks_alone_is_refused():
    assert config("ps", gpu_memory_fraction=0.5).device_count["GPU"] == 0
    with pytest.raises(trainer.ConfigError, match="CPU alone"):
        trainer.Devices().changed({"gpu_memory_fraction": 0.5}).config_for("ps", 1)


def test_a_thread_count_that_comes_too_late_is_refused(tmp_path):
    tf.constant(1)
    with pytest.raises(trainer.ConfigError, match="intra_op_threads cannot take effect"):
        jobs.train(tmp_path, devices=trainer.Devices(intra_op_threads=37))


@pytest.mark.slow
def test_a_roles_settings_reach_its_server(shell):
    threads = []
    for count in (1, 301):
        flags = [*jobs.flags(), f"--gin.ps/Devices.intra_op_threads={count}"]
        ps = shell.start(*shell.cluster(1, 1)["ps-0"], *flags, f"--train_dir={count}")
        ps.wait_for_text("Serving")
        threads.append(psutil.Process(ps.pid).num_threads())
    # gRPC's own threads come and go.
    assert threads[1] - threads[0] >= 200
