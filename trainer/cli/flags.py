"""The flags that several commands share. Flags say who and where; gin says what to train."""

import os
from collections.abc import Sequence

from absl import flags

from trainer import storage
from trainer.cluster.firewall import parse_networks
from trainer.config.text import DEFAULT_FILE, ConfigText, binding_from_flag
from trainer.errors import ConfigError, suggestion
from trainer.launchers.job_spec import JobSpec
from trainer.run.directory import RunDir
from trainer.sources import delta, files
from trainer.sources.files import File

JOB = flags.DEFINE_string(
    "job", None, "This task's job: master (or chief), worker, ps or evaluator."
)
TASK = flags.DEFINE_integer("task", None, "This task's index in its job.")
MASTER_HOST = flags.DEFINE_string("master_host", None, "The master's host:port, if not worker 0.")
WORKER_HOSTS = flags.DEFINE_string(
    "worker_hosts", None, "host:port,... With no hosts, TF_CONFIG or Slurm gives the cluster."
)
PS_HOSTS = flags.DEFINE_string("ps_hosts", None, "The parameter servers' host:port,...")
ALLOW_HOSTS = flags.DEFINE_multi_string(
    "allow_hosts", [], "CIDR,... that a task's port admits besides the job's own hosts."
)
TRAIN_DIR = flags.DEFINE_string(
    "train_dir", None, "The run's directory, in which a job resumes. Default: runs/CONFIG_NAME."
)
START_NEW_MODEL = flags.DEFINE_bool("start_new_model", False, "Sets the run aside and starts over.")
GIN_FILES = flags.DEFINE_multi_string(
    "gin_file", [], f"A path or a shipped config. Repeatable; later wins. Default: {DEFAULT_FILE}."
)
GIN_BINDINGS = flags.DEFINE_multi_string(
    "gin_bindings", [], "An override, like 'A.b=1'. Also written --gin.A.b=1 or --gin.MACRO=text."
)
WORKERS = flags.DEFINE_integer("workers", 1, "Training tasks, the master included.", lower_bound=1)
PS = flags.DEFINE_integer("ps", None, "Parameter servers. Default: 1, or 0 under allreduce.", 0)
EVALUATOR = flags.DEFINE_bool("evaluator", False, "Adds a task that evaluates checkpoints.")
MAX_RESTARTS = flags.DEFINE_integer("max_restarts", 25, "Restarts of a task without progress.", 0)
CHECKPOINT = flags.DEFINE_string(
    "checkpoint", None, "Which one: latest, best or a step. Default: as the job itself chose."
)
INPUT = flags.DEFINE_string(
    "input",
    None,
    "A file, folder or glob. Without it, predict answers JSON lines on standard input.",
)
OUTPUT = flags.DEFINE_string(
    "output", None, "CSV, .jsonl or .parquet. The default is CSV on standard output."
)
KEYS = flags.DEFINE_multi_string(
    "key", [], "A column of the input to copy into the output. Repeatable, except for vectors."
)
NAME = flags.DEFINE_string(
    "name", None, "For serve, the model's, by default model. For manifest, the job's: trainer."
)
ITEMS = flags.DEFINE_string("items", None, "A table of the items that may be recommended.")
JSON = flags.DEFINE_bool("json", False, "Print the same as JSON.")
METRICS_PORT = flags.DEFINE_integer(
    "metrics_port", None, "Serve the job's metrics for Prometheus on this port.", 1, 65535
)

GIN = (GIN_FILES, GIN_BINDINGS)
HOSTS = (MASTER_HOST, WORKER_HOSTS, PS_HOSTS, ALLOW_HOSTS)
ONE_TASK = (JOB, TASK, *HOSTS, TRAIN_DIR, START_NEW_MODEL, *GIN)
WHOLE_JOB = (WORKERS, PS, EVALUATOR, MAX_RESTARTS, TRAIN_DIR, START_NEW_MODEL, *GIN)
# The Estimator program that follows the flags, with its own arguments.
program: list[str] = []


def parse(arguments: Sequence[str], command: str, accepted: Sequence[str]) -> None:
    """Sets the flags' values, and refuses any flag that is not `accepted`."""

    def unknown(name: str) -> ConfigError:
        return ConfigError(
            f"{command} has no flag --{name}. See `python -m trainer {command} --help`."
            + suggestion(name, accepted)
        )

    flags.FLAGS.unparse_flags()
    try:
        _, *extra = flags.FLAGS(["trainer", *_expand_gin_flags(arguments)])
    except flags.UnrecognizedFlagError as error:
        raise unknown(error.flagname) from None
    except flags.Error as error:
        raise ConfigError(f"{error}. See `python -m trainer {command} --help`.") from None
    if extra:
        raise ConfigError(
            f"{extra[0]!r} is not a flag. Put the command first, write flags as --name=value, "
            "and quote a pattern so that the shell leaves it alone."
        )
    for name in flags.FLAGS:
        if flags.FLAGS[name].present and name not in accepted:
            raise unknown(name)


def take_program(arguments: Sequence[str], command: str | None) -> list[str]:
    """Moves any program and its arguments to `program`. Returns the command's own."""
    own, rest = [], list(arguments)
    while rest and command in ("estimator", "manifest"):
        argument = rest.pop(0)
        name, has_value, value = argument.partition("=")
        if name == "--estimator" and command == "manifest":
            rest = [value, *rest] if has_value else rest or [""]
            break
        if command == "estimator" and (argument in ("--", "-m") or not argument.startswith("-")):
            rest = rest if argument == "--" else [argument, *rest]
            break
        own.append(argument)
        takes_value = name[2:] in flags.FLAGS and not flags.FLAGS[name[2:]].boolean
        if not has_value and rest and (takes_value or name.startswith("--gin.")):
            own.append(rest.pop(0))
    is_split = command in ("estimator", "manifest")
    program[:] = rest if is_split else []
    return own if is_split else rest


def bindings() -> list[str]:
    return [binding_from_flag(text) for text in GIN_BINDINGS.value]


def config_text() -> ConfigText:
    """An Estimator program needs no config, so it has no default one."""
    return ConfigText(GIN_FILES.value or ([os.devnull] if program else []), bindings())


def train_dir() -> str:
    if TRAIN_DIR.value == "":
        raise ConfigError("--train_dir is empty. Give a folder.")
    name = os.path.basename((GIN_FILES.value or [DEFAULT_FILE])[-1]).removesuffix(".gin")
    path = os.path.expanduser(TRAIN_DIR.value or os.path.join("runs", name))
    storage.check_scheme(path)
    return path


def serve_metrics(path: str) -> None:
    if METRICS_PORT.value:
        from trainer.monitoring import prometheus

        prometheus.serve(RunDir(path), METRICS_PORT.value)


def data_files(name: str, given: Sequence[str]) -> list[File]:
    """The files that a flag names."""
    return delta.find_table_files(files.patterns(f"--{name}", given))


def allow_hosts(has_ports: bool) -> str:
    """The networks of --allow_hosts, checked and joined by commas."""
    networks = parse_networks(",".join(ALLOW_HOSTS.value))
    if networks and not has_ports:
        raise ConfigError(
            "--allow_hosts is for the ports of a cluster's tasks, and a job that trains in one "
            "process opens none. Drop the flag, or add workers or ps tasks."
        )
    return ",".join(map(str, networks))


def job_spec(path: str) -> JobSpec:
    """The whole job that `launch` or `manifest` is asked for."""
    mode = config_text().value("Trainer.mode")
    ps = PS.value
    if ps is None:
        ps = 0 if mode == "allreduce" else 1
    return JobSpec(
        workers=WORKERS.value,
        ps=ps,
        evaluator=EVALUATOR.value,
        train_dir=path,
        program=program,
        gin_files=GIN_FILES.value,
        gin_bindings=bindings(),
        start_new_model=START_NEW_MODEL.value,
        allow_hosts=allow_hosts(has_ports=WORKERS.value + ps > 1),
    )


def _expand_gin_flags(arguments: Sequence[str]) -> list[str]:
    """Rewrites --gin.NAME=VALUE in place, so that all overrides keep their order."""
    expanded, remaining = [], iter(arguments)
    for argument in remaining:
        if argument.startswith("--gin."):
            binding = argument.removeprefix("--gin.")
            if "=" not in binding:
                value = next(remaining, "--")
                if value.startswith("--"):
                    raise ConfigError(f"{argument} has no value. Write {argument}=VALUE.")
                binding += f"={value}"
            argument = f"--gin_bindings={binding}"
        expanded.append(argument)
    return expanded
