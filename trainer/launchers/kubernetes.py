"""Prints manifests for Kubernetes: plain Jobs, which need no operator, or Kubeflow's TFJob."""

import dataclasses
import posixpath
import re
from collections.abc import Mapping, Sequence

from trainer.cluster.discovery import WORKER_ADDRESS_VARIABLE
from trainer.cluster.restarts import REPLACEMENT_SECS_VARIABLE
from trainer.errors import ConfigError, Held, TrainerError
from trainer.launchers import yaml_text
from trainer.launchers.deployment import (
    CONFIG_PATH,
    GRACE_SECS,
    KEEPER,
    PORT,
    SERVER,
    SERVER_PORTS,
    USER_ID,
    WORKING_DIR,
    Deployment,
    Resources,
)
from trainer.launchers.pod_options import OBJECT_NAME
from trainer.launchers.yaml_text import Object

# No manifest holds the claim, because deleting a job would then delete its checkpoints.
_DEFAULT_CLAIM = "trainer-runs"
_DEFAULT_RESOURCES = Resources(cpu=2, memory_mib=4096)
_TENSORBOARD_RESOURCES = Resources(cpu=0.5, memory_mib=2048)
_LONGEST_NAME = 63 - len("-worker-99999")
_LARGEST_CONFIG = 2**20
# For pods that are lost whole. Kubernetes cannot tell progress, so each task counts its own
# restarts, and fails with exit code 1.
_MOST_RESTARTS = 10_000
# Kubernetes takes about 6 minutes to give up on a silent node's pods, and a Job then backs off for
# up to 10.
_REPLACEMENT_SECS = (6 + 10) * 60
# Of a pod's disk. The rest is for its logs and temporary files.
_CACHE_SHARE = 0.9
_PROBE_SECS = 5
_REPLICA_TYPES = {"worker": "Worker", "ps": "PS", "evaluator": "Evaluator"}


def render_jobs(deployment: Deployment) -> str:
    """An Indexed Job for each role, and a headless Service that gives their pods names."""
    _check(deployment)
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": _labels(deployment),
        "ports": [{"name": "grpc", "port": PORT}],
    }
    jobs = [_job(deployment, role, count) for role, count in deployment.job.roles().items()]
    return _manifest(deployment, [_object(deployment, "v1", "Service", spec=service), *jobs])


def render_tfjob(deployment: Deployment) -> str:
    """A TFJob, whose operator gives each task its role and peers in TF_CONFIG."""
    _check(deployment)
    name, job, is_dynamic = (
        deployment.name,
        deployment.container_job(),
        deployment.takes_new_workers,
    )
    # With dynamic workers, TF_CONFIG tells a ps of no task but itself.
    hosts = job.hosts(lambda peer: f"{name}-{peer}:{PORT}") if is_dynamic else []
    arguments, replicas = _escaped(job.shared_arguments(hosts)), {}
    for role, count in deployment.job.roles().items():
        # The operator looks for this container name and this port name.
        template = _task_template(deployment, role, arguments, "tensorflow", "tfjob-port", "")
        replica = {"replicas": count, "restartPolicy": "ExitCode", "template": template}
        replicas[_REPLICA_TYPES[role]] = replica
    # Once the job has succeeded or failed, pods that still run go, and finished ones keep logs.
    spec: Object = {"runPolicy": {"cleanPodPolicy": "Running"}, "tfReplicaSpecs": replicas}
    if is_dynamic:
        spec["enableDynamicWorker"] = True
    return _manifest(deployment, [_object(deployment, "kubeflow.org/v1", "TFJob", spec=spec)])


def _check(deployment: Deployment) -> None:
    """Refuses names and sizes that Kubernetes would."""
    name = deployment.name
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) or len(name) > _LONGEST_NAME:
        raise ConfigError(
            f"The name is {name!r}. Kubernetes makes hostnames of it, so give at most "
            f"{_LONGEST_NAME} lower-case letters, digits and hyphens, starting with a letter and "
            "not ending in a hyphen."
        )
    for claim in (volume.source for volume in deployment.volumes if volume.source):
        if not re.fullmatch(OBJECT_NAME, claim):
            raise ConfigError(
                f"--volume has the source {claim!r}. On Kubernetes, give the name of a "
                "PersistentVolumeClaim: lower-case letters, digits, hyphens and dots."
            )
    if len(deployment.config.encode()) > _LARGEST_CONFIG:
        raise ConfigError(
            "The gin config is larger than the 1 MiB that a ConfigMap holds. Move its long "
            "values to a file on a volume."
        )


def _manifest(deployment: Deployment, tasks: Sequence[Object]) -> str:
    """The whole file: a firewall, the config, the objects that run the `tasks`, and any others."""
    own_pods = {"podSelector": {"matchLabels": _labels(deployment)}}
    ingress: list[Object] = [{"from": [own_pods], "ports": [{"protocol": "TCP", "port": PORT}]}]
    if deployment.metrics_port:
        ingress.append({"ports": [{"protocol": "TCP", "port": deployment.metrics_port}]})
    policy = {**own_pods, "policyTypes": ["Ingress"], "ingress": ingress}
    files = {posixpath.basename(CONFIG_PATH): deployment.config}
    objects = [
        _object(deployment, "networking.k8s.io/v1", "NetworkPolicy", spec=policy),
        # Immutable, so that a task that restarts reads what its peers read.
        _object(deployment, "v1", "ConfigMap", immutable=True, data=files),
        *tasks,
    ]
    if deployment.tensorboard:
        objects.append(_tensorboard(deployment))
    if deployment.servers:
        objects += _servers(deployment)
    usage = "Start with `kubectl apply -f FILE`. To run it again, first `kubectl delete -f FILE`."
    if any(volume.source is None for volume in deployment.mounts()):
        usage += f"\nIt needs a ReadWriteMany PersistentVolumeClaim named {_DEFAULT_CLAIM}."
    return yaml_text.dump(usage, objects)


def _job(deployment: Deployment, role: str, count: int) -> Object:
    name, job = deployment.name, deployment.container_job()
    train_dir, *program = _escaped([job.train_dir, *job.program])
    arguments = dataclasses.replace(job, train_dir=train_dir, program=program).task_arguments(
        role, "$(JOB_COMPLETION_INDEX)", lambda peer: f"{name}-{peer}.{name}:{PORT}"
    )
    template = _task_template(
        deployment,
        role,
        arguments,
        "trainer",
        "grpc",
        f".{name}",
        restartPolicy="Never",
        subdomain=name,
    )
    final_codes = [TrainerError.exit_code, ConfigError.exit_code, Held.exit_code]
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": final_codes}},
    ]
    spec = {
        "completionMode": "Indexed",
        "completions": count,
        "parallelism": count,
        "backoffLimitPerIndex": max(deployment.max_restarts + 1, _MOST_RESTARTS),
        "maxFailedIndexes": 0,
        "podFailurePolicy": {"rules": rules},
        # A task that is still saving must not meet its replacement.
        "podReplacementPolicy": "Failed",
        "template": template,
    }
    return _object(deployment, "batch/v1", "Job", f"-{role}", spec=spec)


def _task_template(
    deployment: Deployment,
    role: str,
    arguments: list[str],
    container_name: str,
    port_name: str,
    domain: str,
    **pod_fields: str,
) -> Object:
    """The template of a role's pods. `domain` follows a pod's name in its address."""
    resources = _resources(deployment, role)
    variables = deployment.environment()
    variables.setdefault(REPLACEMENT_SECS_VARIABLE, str(_REPLACEMENT_SECS))
    if role == "worker" and deployment.takes_new_workers:
        variables[WORKER_ADDRESS_VARIABLE] = f"{deployment.name}-worker-{{task}}{domain}:{PORT}"
    ports = [{"name": port_name, "containerPort": PORT}]
    if deployment.metrics_arguments(role):
        ports.append({"name": "metrics", "containerPort": deployment.metrics_port})
    if resources.disk_mib:
        # A pod that outgrows its disk is evicted, and the cache would see only the node's.
        gigabytes = resources.disk_mib * 2**20 * _CACHE_SHARE / 1e9
        variables.setdefault("TRAINER_CACHE_GB", f"{gigabytes:.4g}")
    container: Object = {
        "name": container_name,
        # A task restarts inside its pod. A Job waits ever longer to replace a pod, and the TFJob
        # operator keeps no count of those that it replaces.
        "command": list(KEEPER),
        "args": [*arguments, *deployment.metrics_arguments(role)],
        "ports": ports,
        "env": _env(variables),
        # `kubectl describe pod` then shows why a task failed.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = _pod(deployment, container, resources, role)
    spec = {**pod_fields, **pod, "terminationGracePeriodSeconds": GRACE_SECS}
    # A sidecar would outlive the task, and keep its pod from finishing.
    extra = {"app.kubernetes.io/component": role, "sidecar.istio.io/inject": "false"}
    return {"metadata": {"labels": _labels(deployment) | extra}, "spec": spec}


def _resources(deployment: Deployment, role: str) -> Resources:
    asked = deployment.resources.get(role, Resources())
    return dataclasses.replace(
        asked,
        cpu=asked.cpu or _DEFAULT_RESOURCES.cpu,
        memory_mib=asked.memory_mib or _DEFAULT_RESOURCES.memory_mib,
    )


def _servers(deployment: Deployment) -> list[Object]:
    """Model servers, and a Service that gives requests to those that are ready."""
    program, *arguments = _escaped(deployment.server_command())

    def probe(path: str, failures: int) -> Object:
        asked = {"httpGet": {"path": path, "port": "http"}, "timeoutSeconds": _PROBE_SECS}
        return {**asked, "periodSeconds": _PROBE_SECS, "failureThreshold": failures}

    container: Object = {
        "name": SERVER,
        "command": [program],
        "args": arguments,
        "ports": [{"name": name, "containerPort": port} for name, port in SERVER_PORTS.items()],
        "startupProbe": probe("/healthz", 60),
        "livenessProbe": probe("/healthz", 12),
        "readinessProbe": probe("/readyz", 2),
        # Requests still come for a moment after a pod has begun to stop.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_PROBE_SECS)]}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = _pod(deployment, container, _resources(deployment, SERVER), SERVER)
    labels = _labels(deployment, SERVER)
    spec = {**pod, "terminationGracePeriodSeconds": GRACE_SECS}
    template = {"metadata": {"labels": labels}, "spec": spec}
    pods = {
        "replicas": deployment.servers,
        "selector": {"matchLabels": labels},
        "template": template,
    }
    ports = [{"name": name, "port": port} for name, port in SERVER_PORTS.items()]
    return [
        _object(deployment, "apps/v1", "Deployment", f"-{SERVER}", spec=pods),
        _object(
            deployment, "v1", "Service", f"-{SERVER}", spec={"selector": labels, "ports": ports}
        ),
    ]


def _tensorboard(deployment: Deployment) -> Object:
    """TensorBoard on loopback, where only `kubectl port-forward` reaches it."""
    program, *arguments = _escaped(deployment.tensorboard_command("127.0.0.1"))
    container: Object = {"name": "tensorboard", "command": [program], "args": arguments}
    pod = _pod(deployment, container, _TENSORBOARD_RESOURCES, "tensorboard")
    labels = _labels(deployment, "tensorboard")
    template = {"metadata": {"labels": labels}, "spec": pod}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    return _object(deployment, "apps/v1", "Deployment", "-tensorboard", spec=spec)


def _pod(deployment: Deployment, container: Object, asked: Resources, role: str) -> Object:
    """An unprivileged pod around one container. Only a task gets the config, and may write."""
    is_task, options = role in _REPLICA_TYPES, deployment.options
    amounts = {"cpu": f"{asked.cpu:g}", "memory": f"{asked.memory_mib}Mi"}
    if asked.gpu:
        amounts["nvidia.com/gpu"] = str(asked.gpu)
    if asked.disk_mib:
        amounts["ephemeral-storage"] = f"{asked.disk_mib}Mi"
    volumes: list[Object] = [{"name": "tmp", "emptyDir": {}}]
    mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}]
    names: dict[str, str] = {}
    for volume in deployment.mounts():
        claim = volume.source or _DEFAULT_CLAIM
        # A pod that lists one claim twice never starts.
        if claim not in names:
            names[claim] = f"volume-{len(names)}"
            volumes.append({"name": names[claim], "persistentVolumeClaim": {"claimName": claim}})
        mount: Object = {"name": names[claim], "mountPath": volume.path}
        if volume.source is None:
            mount["subPath"] = volume.path.removeprefix(f"{WORKING_DIR}/").lstrip("/")
        if volume.read_only or not is_task:
            mount["readOnly"] = True
        mounts.append(mount)
    if is_task:
        volumes.append({"name": "config", "configMap": {"name": deployment.name}})
        folder = posixpath.dirname(CONFIG_PATH)
        mounts.append({"name": "config", "mountPath": folder, "readOnly": True})
    container = {
        "name": container["name"],
        "image": deployment.image,
        "workingDir": WORKING_DIR,
        **_unless_empty(
            env=_env(options.env), envFrom=[{"secretRef": {"name": n}} for n in options.secret]
        ),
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
        **_unless_empty(
            serviceAccountName=options.service_account,
            imagePullSecrets=[{"name": name} for name in options.pull_secret],
            nodeSelector=options.node_selector.get(role),
            tolerations=[
                {"key": k, "operator": "Exists"} for k in options.toleration.get(role, ())
            ],
        ),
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
        "volumes": volumes,
    }


def _env(variables: Mapping[str, str]) -> list[Object]:
    values = _escaped([*variables.values()])
    return [{"name": name, "value": value} for name, value in zip(variables, values, strict=True)]


def _unless_empty(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value}


def _object(
    deployment: Deployment, api_version: str, kind: str, suffix: str = "", **fields: object
) -> Object:
    metadata = {"name": deployment.name + suffix, "labels": _labels(deployment)}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def _labels(deployment: Deployment, program: str = "trainer") -> dict[str, str]:
    return {"app.kubernetes.io/name": program, "app.kubernetes.io/instance": deployment.name}


def _escaped(arguments: Sequence[str]) -> list[str]:
    """Keeps Kubernetes from expanding $(NAME), and from reading $$ as $."""
    return [argument.replace("$", "$$") for argument in arguments]
