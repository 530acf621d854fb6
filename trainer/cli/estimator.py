"""Runs a program written for tf.estimator: `estimator [flags] program.py [its arguments]`."""

import importlib
import os
import sys
import tempfile

from absl import flags as absl_flags

from trainer import cli, estimator
from trainer.base import memory
from trainer.cli import flags
from trainer.cluster.discovery import discover
from trainer.cluster.firewall import ALLOW_HOSTS_VARIABLE
from trainer.cluster.topology import Topology
from trainer.config.text import ConfigText
from trainer.errors import ConfigError, suggestion
from trainer.estimator import program
from trainer.launchers.children import Main

_ONE_TASK = (flags.JOB, flags.TASK, *flags.HOSTS)
SHARED = (
    *(flags.WORKERS, flags.PS, flags.EVALUATOR, flags.MAX_RESTARTS, flags.TRAIN_DIR),
    *(*_ONE_TASK, *flags.GIN),
)
# The program says what to train, on which data, for how long, and what to keep.
_SETTINGS = (
    *("mode", "loop", "devices", "seed", "transfer_dtype", "checkpoint_secs", "delta_secs"),
    *("trace_steps", "startup_timeout_secs", "peer_timeout_secs"),
)


def run() -> int:
    text = flags.config_text()
    program.check(flags.program)
    _check_settings(text)
    if flags.WORKERS.present or flags.PS.present:
        return _run_cluster()
    return _run_task(text)


def _check_settings(text: ConfigText) -> None:
    for binding in text.bindings:
        selector = binding.selector.removeprefix("trainer.")
        is_usable = selector == "Devices" or (
            selector == "Trainer" and binding.parameter in _SETTINGS
        )
        if binding.parameter and not is_usable:
            raise ConfigError(
                f"{binding.name} has no effect on an Estimator program, which has its own "
                f"settings. The command takes Devices, and Trainer's {', '.join(_SETTINGS)}."
                + suggestion(binding.parameter, _SETTINGS)
            )


def _run_cluster() -> int:
    from trainer.launchers.program import ProgramCluster

    if any(flag.present for flag in _ONE_TASK) or os.environ.get("TF_CONFIG", "").strip("{} "):
        raise ConfigError(
            "--workers and --ps start a whole cluster on this machine, and TF_CONFIG or the flags "
            "for hosts make this one task of another. Drop one of the two."
        )
    with tempfile.TemporaryDirectory() as scratch:
        spec = flags.job_spec(flags.train_dir() if flags.TRAIN_DIR.present else "")
        return ProgramCluster(spec, flags.MAX_RESTARTS.value, _load_main, scratch).run()


def _load_main() -> Main:
    """Imports what every task needs, so that those forked from this process need not."""
    estimator.load_tensorflow()
    for name in ("tf_keras", "trainer.estimator.patches"):
        importlib.import_module(name)
    return cli.main


def _run_task(text: ConfigText) -> int:
    cluster, spec = discover(
        job=flags.JOB.value,
        task=flags.TASK.value,
        master_host=flags.MASTER_HOST.value,
        worker_hosts=flags.WORKER_HOSTS.value,
        ps_hosts=flags.PS_HOSTS.value,
        environ=os.environ,
    )
    topology = Topology(cluster, spec)
    if flags.EVALUATOR.value and not cluster:
        raise ConfigError("--evaluator adds a task to a cluster. Give --workers too.")
    if allowed := flags.allow_hosts(has_ports=topology.is_distributed or spec.type == "evaluator"):
        os.environ[ALLOW_HOSTS_VARIABLE] = allowed
    memory.limit_arenas()
    estimator.load_tensorflow()
    from trainer.cluster import gpus
    from trainer.config.loading import Config
    from trainer.devices import Devices
    from trainer.estimator import patches
    from trainer.estimator.task import Exit, Task

    gpus.hide_from_eager_mode()
    search_path = list(sys.path)
    settings = Config(text).keywords(topology) if text.bindings else {}
    if isinstance(devices := settings.get("devices"), Devices):
        # The program may run an op before it trains.
        devices.check_threads()
    train_dir = flags.train_dir() if flags.TRAIN_DIR.present else None
    task = Task(topology, settings, train_dir, flags.program, has_evaluator=flags.EVALUATOR.value)
    patches.install(task)
    _forget_flags()
    try:
        program.run(flags.program, search_path)
    except Exit as ending:
        return ending.exit_code
    except SystemExit as ending:
        if ending.code:
            task.abort(ending)
        else:
            task.close()
        raise
    except Exception as error:
        task.abort(error)
        _show_error()
        raise SystemExit(1) from None
    task.close()
    # As Python itself would end it, with its exit handlers and its open files' last writes.
    raise SystemExit(0)


def _forget_flags() -> None:
    """The program may define flags of the same names."""
    for module, own in absl_flags.FLAGS.flags_by_module_dict().items():
        for flag in list(own) if module.startswith("trainer.") else ():
            delattr(absl_flags.FLAGS, flag.name)
    absl_flags.FLAGS.unparse_flags()


def _show_error() -> None:
    """Prints the error that is being handled, from the program's own first frame on."""
    kind, error, trace = sys.exc_info()
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__") != "__main__":
        trace = trace.tb_next
    assert kind and error
    sys.excepthook(kind, error.with_traceback(trace), trace)
