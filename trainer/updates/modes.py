"""The modes: which graph each builds, and what its tasks need of each other."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.base import checks
from trainer.base.graphs import ConfigProto
from trainer.cluster.topology import TaskSpec, Topology, cpu_of, device_of
from trainer.coordination.generation import Generation
from trainer.coordination.heartbeat import Beat
from trainer.coordination.peers import Peers
from trainer.errors import ConfigError, PeerLost
from trainer.pipeline.feeder import Replica
from trainer.run.job import Job
from trainer.run.layout import Layout
from trainer.tracing.specs import Kind, VariableSpec
from trainer.updates.asynchronous import Asynchronous
from trainer.updates.base import Updates
from trainer.updates.hybrid import HybridFollower, HybridLeader
from trainer.updates.local import Local
from trainer.updates.overlapping import Overlapping
from trainer.updates.placement import Placement
from trainer.updates.synchronous import SyncFollower, SyncLeader

_MESSAGE_BYTES = 2_100_000_000


class Mode:
    """One task's view of the mode. It chooses where each variable lives, and how changes meet.

    Unless a subclass says so, every worker is in every step.
    """

    name: str
    # Whether a run's weights repeat bit for bit.
    is_exact = True

    def __init__(self, topology: Topology, min_workers: int = 0) -> None:
        self._topology = topology
        # If set, a generation has the workers that are there, and at least so many.
        self.min_workers = min_workers
        # The tasks whose variables outlive the workers.
        self.servers = topology.ps

    @property
    def takes_new_workers(self) -> bool:
        """Whether a worker may join that the other tasks' clusters do not name."""
        return bool(self.servers and self.min_workers)

    def is_served(self, spec: VariableSpec) -> bool:
        """Whether a variable is cut over the `servers`. Otherwise each worker has a copy."""
        return bool(self.servers)

    def place(
        self, layout: Layout, generation: Generation, tower: str, reservable: int
    ) -> Placement:
        """Adds the variables to the default graph."""
        return Placement(
            layout,
            generation_id=generation.id,
            slots_began=generation.slots_began,
            is_served=self.is_served,
            servers=[cpu_of(task) for task in self.servers],
            tower=tower,
            reservable=reservable,
            is_master=self._topology.is_master,
        )

    def build(self, job: Job, generation: Generation, placement: Placement) -> Updates:
        """Adds this worker's training step to the same graph."""
        return Local(job, generation, placement, self._replica(generation))

    def configure(self, config: ConfigProto) -> None:
        """Adds to a worker's ConfigProto. Without filters, one absent worker blocks the others."""
        config.device_filters.extend(["/job:ps", device_of(self._topology.task)])

    def needs(self) -> list[TaskSpec]:
        """The other tasks without which this worker cannot take a step."""
        topology = self._topology
        if not topology.is_master:
            return [*topology.ps, topology.master]
        return [*topology.ps, *([] if self.min_workers else topology.workers[1:])]

    def optional_workers(self, peers: Peers) -> list[TaskSpec]:
        """The workers that the master takes into a generation if they are there."""
        workers = sorted(task for task in peers.tasks if task.type == "worker" and self.min_workers)
        return [t for t in workers if self.takes_new_workers or t in self._topology.workers]

    def workers_a_batch(self) -> int:
        return len(self._topology.workers)

    def may_join(self, own: Beat, generation: Generation) -> bool:
        is_member = generation.members.get(own.task) == own.incarnation
        return is_member and generation.id != own.abandoned

    def trouble(self, peers: Peers, generation: Generation) -> str | None:
        """Says why a worker other than the master must leave the generation that it is in."""
        master = peers.beat(self._topology.master)
        if master and master.generation != generation.id:
            return "The master has paused training."
        return peers.missing(generation.members, self.needs())

    def check_can_recover(self, reason: str) -> None:
        """Raises unless this process can join another generation."""

    def check_fits(self, specs: Sequence[VariableSpec], wire_dtype: tf.DType | None) -> None:
        """Refuses dense variables whose share would not fit in one of TensorFlow's messages."""
        topology, dense = self._topology, [spec for spec in specs if not spec.is_embedding]
        is_served = any(map(self.is_served, dense))
        # To and from a checkpoint, a ps's variables move at their full width.
        narrows = wire_dtype and not is_served
        halved = [s for s in dense if narrows and (s.dtype, s.kind) == (tf.float32, Kind.TRAINED)]
        total = sum(spec.bytes for spec in dense) - sum(spec.bytes // 2 for spec in halved)
        tasks, kind = (topology.ps, "ps tasks") if is_served else (topology.workers, "workers")
        if topology.is_distributed and total > _MESSAGE_BYTES * len(tasks):
            largest = max(dense, key=lambda spec: spec.bytes)
            raise ConfigError(
                f"Each step moves {total / 1e9:.1f} GB of dense variables, most of all "
                f"{largest.name!r}, and a message between tasks holds 2 GB. Use at least "
                f"{-(-total // _MESSAGE_BYTES)} {kind}, or read it only with tf.gather, which "
                "makes it a table."
            )

    def _replica(self, generation: Generation) -> Replica:
        workers = generation.workers
        return Replica(workers.index(str(self._topology.task)), len(workers))


class OneProcess(Mode):
    name = "one process"

    def configure(self, config: ConfigProto) -> None:
        pass


class _Async(Mode):
    name = "async"
    is_exact = False

    @property
    def takes_new_workers(self) -> bool:
        return True

    def build(self, job: Job, generation: Generation, placement: Placement) -> Updates:
        kind = Overlapping if job.settings.steps_in_flight > 1 else Asynchronous
        return kind(job, generation, placement, Replica())

    def needs(self) -> list[TaskSpec]:
        return self._topology.ps

    def workers_a_batch(self) -> int:
        return 1

    def may_join(self, own: Beat, generation: Generation) -> bool:
        return True

    def trouble(self, peers: Peers, generation: Generation) -> str | None:
        return peers.missing(generation.members, self.needs())


class _Sync(Mode):
    name = "sync"

    def build(self, job: Job, generation: Generation, placement: Placement) -> Updates:
        role = SyncLeader if self._topology.is_master else SyncFollower
        return role(job, generation, placement, self._replica(generation))


class _AllReduce(Mode):
    name = "allreduce"

    def configure(self, config: ConfigProto) -> None:
        master = self._topology.master
        leader = f"/job:{master.type}/replica:0/task:{master.index}"
        config.experimental.collective_group_leader = leader
        # By default, a collective's data is copied into messages of 4 kB.
        config.experimental.recv_buf_max_chunk = config.experimental.recv_buf_max_chunk or -1
        super().configure(config)

    def check_can_recover(self, reason: str) -> None:
        # A collective that has failed leaves its server unusable.
        raise PeerLost.restart(reason)


class _Hybrid(_AllReduce):
    name = "hybrid"

    @property
    def takes_new_workers(self) -> bool:
        return False

    def is_served(self, spec: VariableSpec) -> bool:
        return spec.is_embedding

    def build(self, job: Job, generation: Generation, placement: Placement) -> Updates:
        role = HybridLeader if self._topology.is_master else HybridFollower
        return role(job, generation, placement, self._replica(generation))


_MODES = {mode.name: mode for mode in (_Async, _Sync, _AllReduce, _Hybrid)}


def choose(name: str | None, topology: Topology, min_workers: int | None = None) -> Mode:
    """Returns the mode of this name, or the cluster's default. In one process all are alike."""
    if name is not None:
        checks.choice("Trainer.mode", name, list(_MODES))
    least = checks.optional_whole("Trainer.min_workers", min_workers) or 0
    if least > len(topology.workers) and topology.is_master:
        raise ConfigError(
            f"Trainer.min_workers is {least}, but the cluster has {len(topology.workers)}. Lower "
            "it, or add workers."
        )
    if not topology.is_distributed:
        return OneProcess(topology)
    name = name or ("async" if topology.ps else "allreduce")
    if bool(topology.ps) == (name == "allreduce"):
        raise ConfigError(
            "Trainer.mode is 'allreduce', which uses no ps tasks. Remove them, or use 'sync'."
            if topology.ps
            else f"Trainer.mode is {name!r}, which needs a ps task. Add one, or use 'allreduce'."
        )
    if least and name == "async":
        raise ConfigError(
            "Trainer.min_workers is for the synchronous modes. In 'async', a job always goes on "
            "with the workers that are there. Remove it, or set Trainer.mode."
        )
    return _MODES[name](topology, least)
