"""Whether a task fits the job that it has come to, as the master's heartbeat describes that."""

from trainer.cluster.topology import EVALUATOR, Topology
from trainer.coordination.heartbeat import Beat
from trainer.errors import ConfigError


def check_fits(topology: Topology, master: Beat) -> None:
    """Refuses a task whose cluster is not the live master's."""
    task, terms = topology.task, master.terms
    if task == EVALUATOR or master.leaving:
        return
    servers = [name for name in terms.listed if name.startswith("ps-")]
    if task.type != "ps" and servers != [*map(str, topology.ps)]:
        raise ConfigError(
            f"{task} has {len(topology.ps)} ps tasks in its cluster, and the master has "
            f"{len(servers)}. Give every task the same --ps_hosts."
        )
    if str(task) not in terms.listed and not (terms.takes_new_workers and task.type == "worker"):
        raise ConfigError(
            f"{task} is not in the running job, which has {', '.join(terms.listed)}. Only a "
            "worker can join one, in 'async', or in 'sync' with Trainer.min_workers. Otherwise "
            "restart the job on the larger cluster."
        )


def goes_on_without(task: object, master: Beat | None) -> bool:
    """Whether a job is under way that does not need this task."""
    if not master or master.ended_for_good:
        return False
    return str(task) != master.task and str(task) not in master.terms.required
