"""Loads TensorFlow and builds a command's Trainer, from the flags or from a run's saved config."""

import os
from typing import TYPE_CHECKING

from trainer import storage
from trainer.base import memory
from trainer.base.quiet import import_tensorflow
from trainer.cli import flags
from trainer.cluster.discovery import discover
from trainer.cluster.firewall import ALLOW_HOSTS_VARIABLE
from trainer.cluster.topology import TaskSpec, Topology
from trainer.config.text import ConfigText
from trainer.coordination.exclusion import settle
from trainer.errors import ConfigError
from trainer.run import starts
from trainer.run.directory import RunDir, StateFile

if TYPE_CHECKING:
    from trainer.config.loading import Config
    from trainer.devices import Devices
    from trainer.training import Trainer


def trainer_from_flags(text: ConfigText) -> tuple["Trainer", "Config"]:
    """This task's Trainer, and its Config."""
    cluster, task = discover(
        job=flags.JOB.value,
        task=flags.TASK.value,
        master_host=flags.MASTER_HOST.value,
        worker_hosts=flags.WORKER_HOSTS.value,
        ps_hosts=flags.PS_HOSTS.value,
        environ=os.environ,
    )
    # A bad cluster is refused before the seconds that TensorFlow takes to load.
    topology, train_dir = Topology(cluster, task), flags.train_dir()
    # An evaluator gets the same flags as the other tasks, and may not be told the cluster.
    allowed = flags.allow_hosts(has_ports=topology.is_distributed or task.type == "evaluator")
    if allowed:
        os.environ[ALLOW_HOSTS_VARIABLE] = allowed
    with starts.counted(RunDir(train_dir), topology.task, os.environ):
        config = _load(text, [])
        return config.trainer(topology.jobs(with_evaluator=True) or None, task, train_dir), config


def trainer_from_run() -> "Trainer":
    """A Trainer for an existing run. Gin flags are applied on top of its saved config."""
    run_dir = RunDir(flags.train_dir())
    run_dir.require_record()
    settle(run_dir)
    if not storage.exists(run_dir.config_path) and not flags.GIN_FILES.value:
        raise ConfigError(
            f"{run_dir.path} has no config.gin, as when a run is started from Python. Give "
            "--gin_file, or call Trainer.evaluate() or Trainer.export()."
        )
    text = _text_of(run_dir)
    folders = list(filter(os.path.isdir, run_dir.state(StateFile.FOLDERS).read() or []))
    # Paths in the saved config are relative to where the run was started, and any among the
    # command's own settings to where it is.
    names_paths = flags.GIN_FILES.value or any(
        "Devices." not in b or "json_file" in b for b in flags.bindings()
    )
    if folders and not names_paths:
        folders.append(os.getcwd())
        os.chdir(folders[0])
    config = _load(text, folders)
    return config.trainer(None, TaskSpec("worker"), run_dir.path, devices_for_run(run_dir, text))


def devices_for_run(run_dir: RunDir, text: ConfigText | None = None) -> "Devices":
    """The device settings of a command that works on a run from outside it."""
    _start_tensorflow()
    from trainer.config.device_settings import devices_outside_the_job

    return devices_outside_the_job(text or _text_of(run_dir), run_dir.config_path)


def _text_of(run_dir: RunDir) -> ConfigText:
    saved = [run_dir.config_path] if storage.exists(run_dir.config_path) else []
    return ConfigText([*saved, *flags.GIN_FILES.value], flags.bindings())


def _start_tensorflow() -> None:
    memory.limit_arenas()
    import_tensorflow()
    from trainer.cluster import gpus

    gpus.hide_from_eager_mode()


def _load(text: ConfigText, folders: list[str]) -> "Config":
    _start_tensorflow()
    from trainer.config.loading import Config

    return Config(text, folders)
