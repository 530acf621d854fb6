"""A task's settings, joined with what the data and the model turned out to be."""

from collections.abc import Sequence

from trainer.cluster.topology import Topology
from trainer.run import computation
from trainer.run.data import RunData
from trainer.run.directory import RunRecord
from trainer.run.layout import Layout
from trainer.run.settings import Settings
from trainer.sources.growing import GrowingSource


class Job:
    """Everything that a worker needs to build a step. `towers` are the devices that it uses."""

    def __init__(
        self,
        topology: Topology,
        settings: Settings,
        towers: Sequence[str],
        record: RunRecord,
        source: GrowingSource,
    ) -> None:
        self.topology = topology
        self.settings = settings
        self.towers = towers
        self.record = record
        self.schema = record.schema
        self.data = RunData(settings, record, source, topology.local_tasks())
        self.layout = Layout(topology, settings, self.schema)
        self.inventory, self.assignment = self.layout.inventory, self.layout.assignment
        # Tasks can train together only when this is the same for all of them.
        self.fingerprint = f"{self.layout.name}-{record.digest}"
        # Workers must also agree on this, though it may change while the ps tasks keep the weights.
        self.computation = (
            computation.describe(settings, self.layout) if len(topology.workers) > 1 else {}
        )
