"""Docker Compose: a service for each task, on a network of the job's own."""

import hashlib
import posixpath
import re
from typing import Any

from trainer.errors import ConfigError
from trainer.launchers import yaml_text
from trainer.launchers.command import task_arguments
from trainer.launchers.deployment import (
    CONFIG_PATH,
    GRACE_SECS,
    KEEPER,
    PORT,
    TENSORBOARD_PORT,
    WORKING_DIR,
    Deployment,
    Resources,
    Volume,
)

_INSTRUCTIONS = """
Start or resume with `docker compose -f FILE up`. `down` keeps the run; `down -v` deletes it.
Docker's restart policies would also retry exit codes 1 and 2, so each container's entry point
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
    services = {
        f"{role}-{index}": _task(deployment, role, index)
        for role, count in deployment.job.roles().items()
        for index in range(count)
    }
    networks: dict[str, Any] = {"cluster": {}}
    if deployment.tensorboard:
        services["tensorboard"] = _tensorboard(deployment)
        networks["tensorboard"] = {}
    sources = [_source(volume) for volume in deployment.mounts()]
    project = {
        "name": deployment.name,
        "services": services,
        "networks": networks,
        "volumes": {source: {} for source in sources if not _is_folder(source)},
        "configs": {"gin": {"content": deployment.config}},
    }
    return yaml_text.dump(_INSTRUCTIONS, [_literal(project)])


def _task(deployment: Deployment, role: str, index: int) -> dict[str, Any]:
    job = deployment.container_job()
    workers = [f"worker-{number}:{PORT}" for number in range(job.workers)]
    ps = [f"ps-{number}:{PORT}" for number in range(job.ps)]
    return {
        **_service(deployment, read_only=False),
        "hostname": f"{role}-{index}",
        "entrypoint": list(KEEPER),
        "command": task_arguments(job, role, str(index), workers, ps),
        "environment": deployment.environment(),
        "configs": [{"source": "gin", "target": CONFIG_PATH}],
        "networks": ["cluster"],
        "restart": "no",
        "stop_grace_period": f"{GRACE_SECS}s",
        **_limits(deployment.resources.get(role, Resources())),
    }


def _tensorboard(deployment: Deployment) -> dict[str, Any]:
    program, *arguments = deployment.tensorboard_command("0.0.0.0")
    return {
        **_service(deployment, read_only=True),
        "entrypoint": [program],
        "command": arguments,
        "networks": ["tensorboard"],
        "ports": [f"127.0.0.1:{TENSORBOARD_PORT}:{TENSORBOARD_PORT}"],
    }


def _service(deployment: Deployment, read_only: bool) -> dict[str, Any]:
    mounts: list[dict[str, Any]] = []
    for volume in deployment.mounts():
        source = _source(volume)
        mount = {"type": "bind" if _is_folder(source) else "volume", "source": source}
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
    }


def _limits(asked: Resources) -> dict[str, Any]:
    if asked.disk_mib:
        raise ConfigError(
            "Compose cannot reserve disk, because its containers share the engine's. Drop disk= "
            "from --resources."
        )
    limits: dict[str, Any] = {}
    if asked.cpu:
        limits["cpus"] = f"{asked.cpu:g}"
    if asked.memory_mib:
        limits["mem_limit"] = f"{asked.memory_mib}m"
    if asked.gpu:
        devices = [{"driver": "nvidia", "count": asked.gpu, "capabilities": ["gpu"]}]
        limits["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    return limits


def _source(volume: Volume) -> str:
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


def _literal(value: Any) -> Any:
    """Keeps Compose from replacing $NAME, which it does in every value."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_literal(item) for item in value]
    return value.replace("$", "$$") if isinstance(value, str) else value
