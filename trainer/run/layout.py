"""A run's variables and how they are stored, which its data has no part in."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence

from trainer.checkpoints import meaning
from trainer.checkpoints.bundle import Entry
from trainer.cluster.topology import Topology
from trainer.run.settings import Settings
from trainer.schema import Schema
from trainer.variables.group import Home
from trainer.variables.inventory import Inventory
from trainer.variables.optimization import Assignment
from trainer.variables.store import Store


class Layout:
    """Builds the model once. Tasks whose `name` is the same can share weights."""

    def __init__(self, topology: Topology, settings: Settings, schema: Schema) -> None:
        self.schema = schema
        self.inventory = Inventory(settings.model, schema, settings.seed, settings.freeze)
        self.assignment = Assignment(self.inventory.specs, settings.optimizers)
        self._wire_dtype = settings.transfer_dtype if topology.is_distributed else None
        shared = [
            repr(self.inventory.specs),
            repr((self.assignment.patterns, self.assignment.slots)),
            settings.mode,
            repr(settings.transfer_dtype),
            len(topology.ps),
        ]
        self.name = hashlib.blake2b(json.dumps(shared).encode(), digest_size=8).hexdigest()

    @functools.cached_property
    def notes(self) -> list[Entry]:
        """What each checkpoint holds besides its values and its position."""
        return meaning.entries(self.schema)

    def store(self, devices: Sequence[str], slots_began: Mapping[str, int]) -> Store:
        home = Home(f"store_{self.name}", devices, self._wire_dtype)
        return Store(self.inventory.specs, home, self.assignment.optimizations(slots_began))
