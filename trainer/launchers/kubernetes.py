"""Kubernetes with no operator: an Indexed Job for each role, named by a headless Service."""

import dataclasses

from trainer.errors import ConfigError, TrainerError
from trainer.launchers import pods, yaml_text
from trainer.launchers.command import task_arguments
from trainer.launchers.deployment import KEEPER, PORT, Deployment

# For pods that are lost whole. Kubernetes cannot tell progress, so each task counts its own
# restarts, and fails with exit code 1.
_MOST_RESTARTS = 10_000


def render(deployment: Deployment) -> str:
    pods.check(deployment)
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": pods.labels(deployment),
        "ports": [{"name": "grpc", "port": PORT}],
    }
    documents = [
        *pods.surroundings(deployment),
        pods.named(deployment, "v1", "Service") | {"spec": service},
        *(_job(deployment, role, count) for role, count in deployment.job.roles().items()),
        *pods.tensorboard(deployment),
    ]
    return yaml_text.dump(pods.instructions(deployment), documents)


def _job(deployment: Deployment, role: str, count: int) -> pods.Object:
    final_codes = [TrainerError.exit_code, ConfigError.exit_code]
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": final_codes}},
    ]
    template = pods.task_template(deployment, role, _container(deployment, role))
    template["spec"] = {"restartPolicy": "Never", "subdomain": deployment.name, **template["spec"]}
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
    return pods.named(deployment, "batch/v1", "Job", f"-{role}") | {"spec": spec}


def _container(deployment: Deployment, role: str) -> pods.Object:
    name, job = deployment.name, deployment.container_job()
    workers, ps = (
        [f"{name}-{kind}-{index}.{name}:{PORT}" for index in range(count)]
        for kind, count in (("worker", job.workers), ("ps", job.ps))
    )
    (train_dir,) = pods.literal([job.train_dir])
    job = dataclasses.replace(job, train_dir=train_dir)
    return {
        "name": "trainer",
        # A Job waits ever longer to replace a pod, so a task restarts inside the one that it has.
        "command": list(KEEPER),
        "args": task_arguments(job, role, "$(JOB_COMPLETION_INDEX)", workers, ps),
        "ports": [{"name": "grpc", "containerPort": PORT}],
    }
