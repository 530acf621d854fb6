"""A task's settings, joined with what the data and the model turned out to be."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

from trainer.cluster.topology import Topology
from trainer.model import Blocks
from trainer.run.computation import Computation, describe
from trainer.run.data import RunData
from trainer.run.directory import RunRecord
from trainer.run.layout import Layout
from trainer.run.settings import Settings
from trainer.schema import Schema
from trainer.sources.from_files import changed_columns
from trainer.sources.growing import GrowingSource
from trainer.tracing.inventory import Inventory
from trainer.tracing.optimizer_assignment import OptimizerAssignment
from trainer.variables.carrying import blocks_of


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
        # By name, how each column differs that the settings ask to change.
        self.changed_columns = changed_columns(
            self.schema, settings.train_data, accepts_changes=settings.accept_changes
        )

    @functools.cached_property
    def layout(self) -> Layout:
        """The model's variables. It may not be possible to build it before columns have changed."""
        return Layout(self.topology, self.settings, self.schema)

    @property
    def inventory(self) -> Inventory:
        return self.layout.inventory

    @property
    def assignment(self) -> OptimizerAssignment:
        return self.layout.assignment

    @property
    def steps_alone(self) -> bool:
        """Whether a graph must have only one copy of the step, and no loop around it."""
        return self.inventory.steps_alone or bool(self.settings.session_hooks)

    @property
    def fingerprint(self) -> str:
        """Tasks can train together only when this is the same for all of them."""
        return f"{self.layout.name}-{self.record.digest}"

    @functools.cached_property
    def computation(self) -> Computation:
        """Workers must also agree on this, though it may change while ps tasks keep the weights."""
        return describe(self.settings, self.layout) if self.topology.is_distributed else {}

    @functools.cached_property
    def blocks(self) -> Blocks:
        specs = {spec.name: spec for spec in self.inventory.specs}
        return blocks_of(self.settings.model, self.schema, specs)

    def full_record(self) -> RunRecord:
        """The run's record, with what it says of the model brought up to date."""
        blocks = {name: [(b.meaning, b.rows) for b in own] for name, own in self.blocks.items()}
        return dataclasses.replace(self.record, blocks=blocks, key_forms=self.inventory.key_forms)

    def without(self, columns: Collection[str]) -> "Job":
        """The job as if these columns, which the settings ask for, were yet to be added."""
        if not columns:
            return self
        job = self.with_schema(self.schema.without(columns))
        again = {name: f"{name!r} came from a part that is set aside" for name in sorted(columns)}
        job.changed_columns = self.changed_columns | again
        return job

    def with_schema(self, schema: Schema) -> "Job":
        record = dataclasses.replace(self.record, schema=schema)
        return Job(self.topology, self.settings, self.towers, record, self.data.source)
