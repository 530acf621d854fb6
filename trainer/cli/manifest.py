"""Prints the file that launches a job on Kubernetes, Kubeflow, Docker Compose or Slurm."""

import logging
import sys
import uuid

from absl import flags as absl_flags

from trainer.cli import flags
from trainer.errors import ConfigError
from trainer.launchers import compose, kubernetes, pod_options, slurm
from trainer.launchers.deployment import Deployment, parse_resources, parse_volumes
from trainer.launchers.pod_options import PodOptions

SHARED = (*flags.WHOLE_JOB, flags.ALLOW_HOSTS, flags.NAME, flags.ITEMS, flags.METRICS_PORT)
_FORMATS = {
    "kubernetes": kubernetes.render_jobs,
    "tfjob": kubernetes.render_tfjob,
    "compose": compose.render,
    "slurm": slurm.render,
}

FORMAT = absl_flags.DEFINE_enum("format", "kubernetes", [*_FORMATS], "The platform to print for.")
IMAGE = absl_flags.DEFINE_string("image", "trainer", "The container image that every task runs.")
RESOURCES = absl_flags.DEFINE_multi_string(
    "resources", [], "What each task of a role gets, like worker:cpu=4,memory=8Gi,disk=100Gi,gpu=1."
)
VOLUMES = absl_flags.DEFINE_multi_string(
    "volume", [], "A claim, volume or folder for every task to mount, as SOURCE:/PATH[:ro]."
)
TENSORBOARD = absl_flags.DEFINE_bool("tensorboard", False, "Also run TensorBoard on the run.")
SERVE = absl_flags.DEFINE_integer("serve", 0, "Also run so many model servers on the run.", 0, 1000)
ENV = absl_flags.DEFINE_multi_string("env", [], "NAME=VALUE, for every container. Repeatable.")
SECRETS = absl_flags.DEFINE_multi_string(
    "secret", [], "A Secret whose keys every container gets as variables. Repeatable."
)
SERVICE_ACCOUNT = absl_flags.DEFINE_string("service_account", None, "The pods' service account.")
PULL_SECRETS = absl_flags.DEFINE_multi_string("pull_secret", [], "A Secret for pulling the image.")
NODE_SELECTORS = absl_flags.DEFINE_multi_string(
    "node_selector", [], "A label that a role's nodes must have, like worker:pool=spot."
)
TOLERATIONS = absl_flags.DEFINE_multi_string(
    "toleration", [], "The key of a taint that a role tolerates, like worker:spot."
)
ESTIMATOR = absl_flags.DEFINE_string(
    "estimator", None, "An Estimator program to run, as the image has it. Its own arguments follow."
)

_log = logging.getLogger(__name__)


def run() -> None:
    if flags.program:
        _check_program()
    job = flags.job_spec(flags.train_dir())
    config = flags.config_text()
    mode = config.value("Trainer.mode")
    is_elastic = mode in (None, "async") or (mode == "sync" and config.value("Trainer.min_workers"))
    deployment = Deployment(
        job=job,
        name="trainer" if flags.NAME.value is None else flags.NAME.value,
        image=IMAGE.value,
        config=config.text,
        max_restarts=flags.MAX_RESTARTS.value,
        # A failure is final for its launch id, so a file that has one cannot simply be used again.
        launch_id=uuid.uuid4().hex if job.start_new_model else None,
        resources=parse_resources(RESOURCES.value),
        volumes=parse_volumes(VOLUMES.value),
        tensorboard=TENSORBOARD.value,
        servers=SERVE.value,
        items=flags.ITEMS.value,
        options=PodOptions(
            env=pod_options.parse_env(ENV.value),
            secret=SECRETS.value,
            service_account=SERVICE_ACCOUNT.value,
            pull_secret=PULL_SECRETS.value,
            node_selector=pod_options.parse_node_selectors(NODE_SELECTORS.value),
            toleration=pod_options.parse_tolerations(TOLERATIONS.value),
        ),
        metrics_port=flags.METRICS_PORT.value,
        takes_new_workers=bool(job.ps and is_elastic and not job.program),
    )
    if FORMAT.value == "slurm" and IMAGE.present:
        raise ConfigError(
            "The Slurm script runs no container, so --image cannot take effect. Drop the flag, "
            "and submit with the trainer's environment active or PYTHON set to its interpreter."
        )
    text = _FORMATS[FORMAT.value](deployment)
    if FORMAT.value in ("kubernetes", "tfjob") and not IMAGE.present:
        _log.warning("Give --image, naming an image that the cluster's nodes can pull.")
    sys.stdout.buffer.write(text.encode())


def _check_program() -> None:
    if not flags.program[0] or flags.program[0].startswith("--"):
        raise ConfigError("--estimator comes last. Give it a program, and then its arguments.")
    if not flags.TRAIN_DIR.value:
        raise ConfigError("Give --train_dir: the program's model_dir, or a folder that holds it.")
    if flags.START_NEW_MODEL.value or SERVE.value:
        raise ConfigError(
            "--start_new_model and --serve are for the trainer's own models. Drop them. For a new "
            "model, give the program another model_dir."
        )
