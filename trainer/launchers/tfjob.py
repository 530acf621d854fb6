"""Kubeflow's TFJob, whose operator gives each task its role and peers in TF_CONFIG."""

from trainer.launchers import pods, yaml_text
from trainer.launchers.command import job_arguments
from trainer.launchers.deployment import KEEPER, PORT, Deployment

_REPLICA_TYPES = {"worker": "Worker", "ps": "PS", "evaluator": "Evaluator"}


def render(deployment: Deployment) -> str:
    pods.check(deployment)
    # The operator looks for this container name and this port name.
    container = {
        "name": "tensorflow",
        # The operator restarts a task by deleting its pod, and so keeps no count of restarts.
        "command": list(KEEPER),
        "args": pods.literal(job_arguments(deployment.container_job())),
        "ports": [{"name": "tfjob-port", "containerPort": PORT}],
    }
    replicas = {
        _REPLICA_TYPES[role]: {
            "replicas": count,
            "restartPolicy": "ExitCode",
            "template": pods.task_template(deployment, role, container),
        }
        for role, count in deployment.job.roles().items()
    }
    # Once the job has succeeded or failed, pods that still run go, and finished ones keep logs.
    spec = {"runPolicy": {"cleanPodPolicy": "Running"}, "tfReplicaSpecs": replicas}
    documents = [
        *pods.surroundings(deployment),
        pods.named(deployment, "kubeflow.org/v1", "TFJob") | {"spec": spec},
        *pods.tensorboard(deployment),
    ]
    return yaml_text.dump(pods.instructions(deployment), documents)
