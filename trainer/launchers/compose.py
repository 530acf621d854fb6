"""Prints a Docker Compose file: a service for each task, on a network of the job's own."""

import hashlib
import posixpath
import re

from trainer.cluster.topology import TaskSpec
from trainer.errors import ConfigError
from trainer.launchers import yaml_text
from trainer.launchers.deployment import (
    CONFIG_PATH,
    GRACE_SECS,
    KEEPER,
    PORT,
    SERVER,
    SERVER_PORTS,
    TENSORBOARD_PORT,
    WORKING_DIR,
    Deployment,
    Resources,
    Volume,
)
from trainer.launchers.yaml_text import Object

_INSTRUCTIONS = """
Start or resume with `docker compose -f FILE up`. `down` keeps the run; `down -v` deletes it.
Docker's restart policies would also retry exit codes 1 to 3, so each container's entry point
restarts its own task, on codes from 128.
"""
# An empty folder of the image's user. A new volume takes its owner from where it is mounted.
_OWNED_FOLDER = "/volume"


def render(deployment: Deployment) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", deployment.name):
        raise ConfigError(
            f"The name is {deployment.name!r}. Compose takes lower-case letters, digits, hyphens "
            "and underscores, starting with a letter or a digit."
        )
    deployment.options.refuse_kubernetes_only("Compose")
    services = {str(task): _task(deployment, task) for task in deployment.job.tasks()}
    networks: Object = {"cluster": {}}
    if deployment.tensorboard:
        services["tensorboard"] = _tensorboard(deployment)
        networks["tensorboard"] = {}
    if deployment.servers:
        services[SERVER] = _servers(deployment)
        networks[SERVER] = {}
    sources = [_source(volume) for volume in deployment.mounts()]
    project: Object = {
        "name": deployment.name,
        "services": services,
        "networks": networks,
        "volumes": {source: {} for source in sources if not _is_folder(source)},
        "configs": {"gin": {"content": deployment.config}},
    }
    return yaml_text.dump(_INSTRUCTIONS, [_escaped(project)])


def _task(deployment: Deployment, task: TaskSpec) -> Object:
    job, port = deployment.container_job(), deployment.metrics_port
    command = job.task_arguments(task.type, task.index, lambda peer: f"{peer}:{PORT}")
    metrics = [] if task.index else deployment.metrics_arguments(task.type)
    return {
        **_service(deployment, read_only=False),
        "hostname": str(task),
        "entrypoint": list(KEEPER),
        "command": [*command, *metrics],
        **({"ports": [f"127.0.0.1:{port}:{port}"]} if metrics else {}),
        "environment": deployment.environment(),
        "configs": [{"source": "gin", "target": CONFIG_PATH}],
        "networks": ["cluster"],
        "restart": "no",
        "stop_grace_period": f"{GRACE_SECS}s",
        **_limits(deployment.resources.get(task.type, Resources())),
    }


def _tensorboard(deployment: Deployment) -> Object:
    program, *arguments = deployment.tensorboard_command("0.0.0.0")
    return {
        **_service(deployment, read_only=True),
        "entrypoint": [program],
        "command": arguments,
        "networks": ["tensorboard"],
        "ports": [f"127.0.0.1:{TENSORBOARD_PORT}:{TENSORBOARD_PORT}"],
    }


def _servers(deployment: Deployment) -> Object:
    """One server has the usual ports of the host. Several get free ones, which `ps` shows."""
    program, *arguments = deployment.server_command()
    url = f"http://127.0.0.1:{SERVER_PORTS['http']}/readyz"
    is_alone = deployment.servers == 1
    return {
        **_service(deployment, read_only=True),
        "entrypoint": [program],
        "command": arguments,
        "scale": deployment.servers,
        "networks": [SERVER],
        "ports": [f"127.0.0.1:{port if is_alone else ''}:{port}" for port in SERVER_PORTS.values()],
        "healthcheck": {
            "test": ["CMD", program, "-c", f"import urllib.request as r; r.urlopen({url!r})"],
            "interval": "10s",
        },
        "restart": "unless-stopped",
        "stop_grace_period": f"{GRACE_SECS}s",
        **_limits(deployment.resources.get(SERVER, Resources())),
    }


def _service(deployment: Deployment, read_only: bool) -> Object:
    """What all the services have in common."""
    mounts: list[Object] = []
    for volume in deployment.mounts():
        source = _source(volume)
        mount: Object = {"type": "bind" if _is_folder(source) else "volume", "source": source}
        mounts.append(mount | {"target": volume.path, "read_only": read_only or volume.read_only})
        if volume.source is None and not read_only and volume.path != _OWNED_FOLDER:
            mounts[-1]["volume"] = {"nocopy": True}
            mounts.append(mount | {"target": _OWNED_FOLDER})
    return {
        "image": deployment.image,
        "working_dir": WORKING_DIR,
        "init": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "volumes": mounts,
        **({"environment": dict(deployment.options.env)} if deployment.options.env else {}),
    }


def _limits(asked: Resources) -> Object:
    if asked.disk_mib:
        raise ConfigError(
            "Compose cannot reserve disk, because its containers share the engine's. Drop disk= "
            "from --resources."
        )
    limits: Object = {}
    if asked.cpu:
        limits["cpus"] = f"{asked.cpu:g}"
    if asked.memory_mib:
        limits["mem_limit"] = f"{asked.memory_mib}m"
    if asked.gpu:
        devices = [{"driver": "nvidia", "count": asked.gpu, "capabilities": ["gpu"]}]
        limits["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    return limits


def _source(volume: Volume) -> str:
    """A folder of the host, or the name of a Docker volume."""
    if volume.source is None:
        # Named after the path, so that another train_dir is another run.
        words = re.findall("[A-Za-z0-9]+", posixpath.basename(volume.path))
        return "-".join(["run", *words[:4], hashlib.sha256(volume.path.encode()).hexdigest()[:8]])
    if not (_is_folder(volume.source) or re.fullmatch(r"[A-Za-z0-9][\w.-]*", volume.source, re.A)):
        raise ConfigError(
            f"--volume has the source {volume.source!r}. Compose takes a folder that starts with "
            "/, . or ~, or a volume's name in letters, digits and . _ -."
        )
    return volume.source


def _is_folder(source: str) -> bool:
    return source.startswith(("/", ".", "~"))


def _escaped(value: object) -> object:
    """Keeps Compose from replacing $NAME, which it does in every value."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
