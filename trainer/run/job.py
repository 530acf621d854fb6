"""A task's settings, joined with what the data and the model turned out to be."""

import hashlib
import json
from collections.abc import Sequence

from trainer.cluster.topology import Topology
from trainer.pipeline.order import RowOrder
from trainer.run.settings import Settings
from trainer.schema import Schema
from trainer.sources.bound import BoundSource
from trainer.variables.inventory import Inventory
from trainer.variables.optimization import Assignment


class Job:
    """Opens the training data and builds the model once. `towers` are this task's devices."""

    def __init__(
        self, topology: Topology, settings: Settings, towers: Sequence[str], schema: Schema
    ) -> None:
        self.topology = topology
        self.settings = settings
        self.towers = towers
        self.schema = schema
        self.source = BoundSource(settings.train_data, schema)
        self.rows, self.locality = self.source.rows, self.source.locality
        self.order = RowOrder(self.rows, settings.seed, self.locality)
        self.inventory = Inventory(settings.model, schema, settings.seed, settings.freeze)
        self.assignment = Assignment(self.inventory.specs, settings.optimizers)
        shared = [
            repr(self.inventory.specs),
            repr((self.assignment.patterns, self.assignment.slots)),
            self.source.is_weighted,
            settings.mode,
            settings.seed,
            repr(settings.transfer_dtype),
            self.rows,
            repr(self.locality),
            len(topology.ps),
        ]
        # Tasks can train together only when this is the same for all of them.
        self.fingerprint = hashlib.blake2b(json.dumps(shared).encode(), digest_size=8).hexdigest()
