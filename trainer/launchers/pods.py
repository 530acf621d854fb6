"""The Kubernetes objects that plain Jobs and a TFJob have in common."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any

from trainer.cluster.restarts import REPLACEMENT_SECS_VARIABLE
from trainer.errors import ConfigError
from trainer.launchers.deployment import (
    CONFIG_PATH,
    GRACE_SECS,
    PORT,
    USER_ID,
    WORKING_DIR,
    Deployment,
    Resources,
)

Object = dict[str, Any]

# No manifest holds the claim, because deleting a job would then delete its checkpoints.
DEFAULT_CLAIM = "trainer-runs"

_DEFAULT_RESOURCES = Resources(cpu=2, memory_mib=4096)
_TENSORBOARD_RESOURCES = Resources(cpu=0.5, memory_mib=2048)
_LONGEST_NAME = 63 - len("-worker-99999")
_LARGEST_CONFIG = 2**20
# Kubernetes takes about 6 minutes to give up on a silent node's pods, and a Job then backs off for
# up to 10.
_REPLACEMENT_SECS = (6 + 10) * 60
# Of a pod's disk. The rest is for its logs and temporary files.
_CACHE_SHARE = 0.9


def check(deployment: Deployment) -> None:
    name = deployment.name
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) or len(name) > _LONGEST_NAME:
        raise ConfigError(
            f"The name is {name!r}. Kubernetes makes hostnames of it, so give at most "
            f"{_LONGEST_NAME} lower-case letters, digits and hyphens, starting with a letter and "
            "not ending in a hyphen."
        )
    label = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
    for claim in (volume.source for volume in deployment.volumes if volume.source):
        if not re.fullmatch(rf"{label}(\.{label})*", claim) or len(claim) > 253:
            raise ConfigError(
                f"--volume has the source {claim!r}. On Kubernetes, give the name of a "
                "PersistentVolumeClaim: lower-case letters, digits, hyphens and dots."
            )
    if len(deployment.config.encode()) > _LARGEST_CONFIG:
        raise ConfigError(
            "The gin config is larger than the 1 MiB that a ConfigMap holds. Move its long "
            "values to a file on a volume."
        )


def instructions(deployment: Deployment) -> str:
    lines = ["Start with `kubectl apply -f FILE`. To run it again, first `kubectl delete -f FILE`."]
    if any(volume.source is None for volume in deployment.mounts()):
        lines.append(f"It needs a ReadWriteMany PersistentVolumeClaim named {DEFAULT_CLAIM}.")
    return "\n".join(lines)


def literal(arguments: Sequence[str]) -> list[str]:
    """Keeps Kubernetes from expanding $(NAME), and from reading $$ as $."""
    return [argument.replace("$", "$$") for argument in arguments]


def labels(deployment: Deployment, program: str = "trainer") -> dict[str, str]:
    return {"app.kubernetes.io/name": program, "app.kubernetes.io/instance": deployment.name}


def named(deployment: Deployment, api_version: str, kind: str, suffix: str = "") -> Object:
    metadata = {"name": deployment.name + suffix, "labels": labels(deployment)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def surroundings(deployment: Deployment) -> list[Object]:
    """What must exist before a task starts: its firewall and its config."""
    own_pods = {"podSelector": {"matchLabels": labels(deployment)}}
    ingress = [{"from": [own_pods], "ports": [{"protocol": "TCP", "port": PORT}]}]
    policy = {"spec": {**own_pods, "policyTypes": ["Ingress"], "ingress": ingress}}
    # Immutable, so that a task that restarts reads what its peers read.
    config = {"immutable": True, "data": {posixpath.basename(CONFIG_PATH): deployment.config}}
    return [
        named(deployment, "networking.k8s.io/v1", "NetworkPolicy") | policy,
        named(deployment, "v1", "ConfigMap") | config,
    ]


def task_template(deployment: Deployment, role: str, container: Object) -> Object:
    """A role's pod, around a container that has its name, command, args and port."""
    asked = deployment.resources.get(role, Resources())
    resources = Resources(
        asked.cpu or _DEFAULT_RESOURCES.cpu,
        asked.memory_mib or _DEFAULT_RESOURCES.memory_mib,
        asked.gpu,
        asked.disk_mib,
    )
    variables = deployment.environment() | {REPLACEMENT_SECS_VARIABLE: str(_REPLACEMENT_SECS)}
    if asked.disk_mib:
        # A pod that outgrows its disk is evicted, and the cache would see only the node's.
        variables["TRAINER_CACHE_GB"] = f"{asked.disk_mib * 2**20 * _CACHE_SHARE / 1e9:.4g}"
    container = container | {
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        # `kubectl describe pod` then shows why a task failed.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = _pod(deployment, container, resources, read_only=False)
    pod["terminationGracePeriodSeconds"] = GRACE_SECS
    pod["volumes"].append({"name": "config", "configMap": {"name": deployment.name}})
    pod["containers"][0]["volumeMounts"].append(
        {"name": "config", "mountPath": posixpath.dirname(CONFIG_PATH), "readOnly": True}
    )
    # A sidecar would outlive the task, and keep its pod from finishing.
    extra = {"app.kubernetes.io/component": role, "sidecar.istio.io/inject": "false"}
    return {"metadata": {"labels": labels(deployment) | extra}, "spec": pod}


def tensorboard(deployment: Deployment) -> list[Object]:
    """TensorBoard, if it was asked for. On loopback, only `kubectl port-forward` reaches it."""
    if not deployment.tensorboard:
        return []
    program, *arguments = literal(deployment.tensorboard_command("127.0.0.1"))
    container = {"name": "tensorboard", "command": [program], "args": arguments}
    pod = _pod(deployment, container, _TENSORBOARD_RESOURCES, read_only=True)
    own = labels(deployment, "tensorboard")
    template = {"metadata": {"labels": own}, "spec": pod}
    spec = {"replicas": 1, "selector": {"matchLabels": own}, "template": template}
    return [named(deployment, "apps/v1", "Deployment", "-tensorboard") | {"spec": spec}]


def _pod(deployment: Deployment, container: Object, asked: Resources, read_only: bool) -> Object:
    amounts = {"cpu": f"{asked.cpu:g}", "memory": f"{asked.memory_mib}Mi"}
    if asked.gpu:
        amounts["nvidia.com/gpu"] = str(asked.gpu)
    if asked.disk_mib:
        amounts["ephemeral-storage"] = f"{asked.disk_mib}Mi"
    mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}]
    claims: dict[str, str] = {}
    for volume in deployment.mounts():
        # A pod that lists one claim twice never starts.
        name = claims.setdefault(volume.source or DEFAULT_CLAIM, f"volume-{len(claims)}")
        mount: Object = {"name": name, "mountPath": volume.path}
        if volume.source is None:
            mount["subPath"] = volume.path.removeprefix(f"{WORKING_DIR}/").lstrip("/")
        if read_only or volume.read_only:
            mount["readOnly"] = True
        mounts.append(mount)
    container = {
        "name": container["name"],
        "image": deployment.image,
        "workingDir": WORKING_DIR,
        **container,
        # A task sizes its thread pools by its CPU limit.
        "resources": {"requests": amounts, "limits": amounts},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "volumeMounts": mounts,
    }
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "fsGroup": USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [
            {"name": "tmp", "emptyDir": {}},
            *({"name": n, "persistentVolumeClaim": {"claimName": c}} for c, n in claims.items()),
        ],
    }
