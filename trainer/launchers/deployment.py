"""What every manifest is printed from: a job, and what a platform must give it."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence

from trainer import storage
from trainer.cluster.discovery import WORKER_ADDRESS_VARIABLE
from trainer.cluster.restarts import LAUNCH_ID_VARIABLE, MAX_RESTARTS_VARIABLE
from trainer.errors import ConfigError, suggestion
from trainer.launchers.job_spec import JobSpec
from trainer.launchers.pod_options import PodOptions

PORT = 2222
TENSORBOARD_PORT = 6006
SERVER_PORTS = {"http": 8501, "grpc": 8500}
# A task saves within 10 s of SIGTERM. The rest is for large checkpoints and slow storage.
GRACE_SECS = 60
CONFIG_PATH = "/etc/trainer/config.gin"
# These two are the Dockerfile's.
WORKING_DIR = "/work"
USER_ID = 10001

KEEPER = ("python", "-m", "trainer.launchers.keeper")

_OWN_VARIABLES = {LAUNCH_ID_VARIABLE, MAX_RESTARTS_VARIABLE, WORKER_ADDRESS_VARIABLE, "TF_CONFIG"}
SERVER = "serve"
_ROLES = ("worker", "ps", "evaluator", SERVER)
_SIZE = (r"\d{1,9}(\.\d{1,3})?[MGT]i?B?", "a size with its unit, like 512Mi or 8Gi")
_AMOUNTS = {
    "cpu": (r"\d{1,6}(\.\d{1,3})?", "a number of CPUs, like 4 or 0.5"),
    "memory": _SIZE,
    "disk": _SIZE,
    "gpu": (r"\d{1,6}", "a whole number of GPUs"),
}


@dataclasses.dataclass(frozen=True)
class Resources:
    """What one task of a role asks for. Zero leaves it to the platform."""

    cpu: float = 0
    memory_mib: int = 0
    gpu: int = 0
    disk_mib: int = 0


@dataclasses.dataclass(frozen=True)
class Volume:
    """Storage that every task mounts at `path`. A source of None is the format's default."""

    source: str | None
    path: str
    read_only: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Deployment:
    """A job with its image, resources and volumes. `config` is the text of all its gin."""

    job: JobSpec
    name: str
    image: str
    config: str
    max_restarts: int
    launch_id: str | None
    resources: Mapping[str, Resources]
    volumes: Sequence[Volume]
    tensorboard: bool
    servers: int = 0
    items: str | None = None  # that the servers recommend
    options: PodOptions = dataclasses.field(default_factory=PodOptions)
    metrics_port: int | None = None
    takes_new_workers: bool = False

    def __post_init__(self) -> None:
        job = self.job
        if self.items is not None and not self.servers:
            raise ConfigError("--items is for the model servers. Add --serve=1, or drop it.")
        texts = [job.train_dir, self.items or "", *job.gin_files, *job.gin_bindings, *job.program]
        texts += self.options.env.values()
        counts = job.roles() | {SERVER: self.servers, "tensorboard": self.tensorboard}
        self.options.check_roles([role for role in counts if counts[role]])
        for name in self.options.env.keys() & _OWN_VARIABLES:
            raise ConfigError(f"--env sets {name}, which is the manifest's own. Drop that.")
        if self.metrics_port and (job.program or self.metrics_port == PORT):
            raise ConfigError(
                f"--metrics_port is not for Estimator programs, and the tasks use {PORT}. "
                "Drop it, or give another."
            )
        for volume in self.volumes:
            texts += [volume.source or "", volume.path]
        for text in [*texts, self.config]:
            if re.search("[\0\ud800-\udfff]", text):
                raise ConfigError(
                    f"{text[:200]!r} is not UTF-8 text, or holds a NUL, so a manifest cannot "
                    "carry it. Rename or retype it."
                )
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._/:@-]*", self.image):
            raise ConfigError(
                f"The image is {self.image!r}. An image is named like registry/repository:tag, "
                "in letters, digits and . _ - / : @."
            )
        for role, asked in self.resources.items():
            if not (job.roles() | {SERVER: self.servers}).get(role):
                raise ConfigError(f"--resources names {role}, but the job has none. Add --{role}.")
            if role == "ps" and asked.gpu:
                raise ConfigError(
                    "--resources gives ps tasks a GPU, but they work on the CPU alone. Drop their "
                    "gpu=."
                )

    def container_job(self) -> JobSpec:
        """The job as a container sees it, with all of its gin in one mounted file."""
        return dataclasses.replace(self.job, gin_files=[CONFIG_PATH], gin_bindings=())

    def environment(self) -> dict[str, str]:
        launch = {LAUNCH_ID_VARIABLE: self.launch_id} if self.launch_id else {}
        return {MAX_RESTARTS_VARIABLE: str(self.max_restarts), **launch, **self.options.env}

    def metrics_arguments(self, role: str) -> list[str]:
        """Every worker serves the whole job's metrics, since they share one template."""
        return (
            [f"--metrics_port={self.metrics_port}"]
            if self.metrics_port and role == "worker"
            else []
        )

    def mounts(self) -> list[Volume]:
        """The user's volumes, and a default one for train_dir when none of them holds it."""
        if not storage.is_local(self.job.train_dir):
            return list(self.volumes)
        train_dir = _in_container(self.job.train_dir)
        holders = [volume for volume in self.volumes if _holds(volume.path, train_dir)]
        if not holders:
            return [*self.volumes, Volume(None, _mount_point(train_dir, "--train_dir"))]
        holder = max(holders, key=lambda volume: len(volume.path))
        if holder.read_only:
            raise ConfigError(
                f"The volume at {holder.path} is read-only, but holds --train_dir. Drop its :ro, "
                "or train somewhere else."
            )
        return list(self.volumes)

    def server_command(self) -> list[str]:
        """A server has no gin, so one that is given a GPU is told to use it."""
        command = ["python", "-m", "trainer", "serve", f"--train_dir={self.job.train_dir}"]
        command.append("--host=0.0.0.0")
        if self.items is not None:
            command.append(f"--items={self.items}")
        if self.resources.get(SERVER, Resources()).gpu:
            command.append("--gin.Devices.require_gpu=True")
        return command

    def tensorboard_command(self, host: str) -> list[str]:
        logdir = f"--logdir={self.job.train_dir}"
        is_on_s3 = storage.is_on_s3(self.job.train_dir)
        program = ["python", "-m", "trainer.launchers.tensorboard"] if is_on_s3 else ["tensorboard"]
        return [*program, logdir, f"--host={host}", f"--port={TENSORBOARD_PORT}"]


def parse_resources(texts: Sequence[str]) -> dict[str, Resources]:
    """Reads values like `worker:cpu=4,memory=8Gi,gpu=1`. Later ones add to earlier ones."""
    resources: dict[str, Resources] = {}
    for text in texts:
        role, _, amounts = (part.strip() for part in text.partition(":"))
        if role not in _ROLES:
            raise ConfigError(
                f"--resources={text} names no role. Start it with worker, ps, evaluator or serve, "
                "like worker:cpu=4,memory=8Gi,gpu=1." + suggestion(role, _ROLES)
            )
        for amount in amounts.split(","):
            kind, _, value = (part.strip() for part in amount.partition("="))
            resources[role] = _with_amount(resources.get(role, Resources()), kind, value)
    return resources


def _with_amount(resources: Resources, kind: str, value: str) -> Resources:
    if kind not in _AMOUNTS:
        raise ConfigError(
            f"--resources asks for {kind!r}. Give cpu, memory, disk or gpu."
            + suggestion(kind, _AMOUNTS)
        )
    pattern, wanted = _AMOUNTS[kind]
    if not re.fullmatch(pattern, value):
        raise ConfigError(f"--resources has {kind}={value!r}. Give {wanted}.")
    number = value.rstrip("MGTiB")
    if kind != "gpu" and not float(number):
        raise ConfigError(f"--resources has {kind}={value!r}. Give more than 0, or leave it out.")
    if kind in ("memory", "disk"):
        mib = float(number) * 1024 ** "MGT".index(value[len(number)])
        return dataclasses.replace(resources, **{f"{kind}_mib": max(round(mib), 1)})
    if kind == "cpu":
        return dataclasses.replace(resources, cpu=float(value))
    return dataclasses.replace(resources, gpu=int(value))


def parse_volumes(texts: Sequence[str]) -> list[Volume]:
    """Reads values like `datasets:/data:ro`."""
    volumes: dict[str, Volume] = {}
    for text in texts:
        match = re.fullmatch(r"([^:]+):(/[^:]*)(?::(ro|rw))?", text)
        if not match:
            raise ConfigError(
                f"--volume is {text!r}. Write it as SOURCE:/PATH or SOURCE:/PATH:ro, with no "
                "other colon."
            )
        path = _mount_point(_in_container(match[2]), "--volume")
        if path in volumes:
            raise ConfigError(f"Two volumes are mounted at {path}. Give each a path of its own.")
        volumes[path] = Volume(match[1], path, match[3] == "ro")
    return list(volumes.values())


def _in_container(path: str) -> str:
    """The absolute path that a container makes of a relative one."""
    return "/" + posixpath.normpath(posixpath.join(WORKING_DIR, path)).lstrip("/")


def _holds(folder: str, path: str) -> bool:
    return posixpath.commonpath([folder, path]) == folder


def _mount_point(path: str, flag: str) -> str:
    """`path`, if a volume can be mounted there."""
    if ":" in path:
        raise ConfigError(f"{flag} is mounted at {path!r}, and a mount path cannot hold a colon.")
    if path == "/tmp" or _holds(path, CONFIG_PATH):
        raise ConfigError(
            f"{flag} would be mounted over {path}, which the container needs. Give a folder of "
            "its own, like /runs/first."
        )
    return path
