"""A run's variables and how they are stored, whatever its data."""

import copy
import functools
import hashlib
import json
from collections.abc import Callable, Mapping

from trainer.base.hashing import stable_seed
from trainer.checkpoints import contents
from trainer.checkpoints.bundle import Entry, integers
from trainer.checkpoints.checkpoint import Chain
from trainer.cluster.topology import Topology
from trainer.run.settings import Settings
from trainer.schema import Schema
from trainer.tracing.inventory import DeclaringModel, Inventory
from trainer.tracing.optimizer_assignment import OptimizerAssignment
from trainer.tracing.specs import VariableSpec
from trainer.variables.group import Home
from trainer.variables.store import SMALL_EMBEDDING_BYTES, Store


class Layout:
    """Builds the model once, to learn its variables. Tasks with one `name` can share weights."""

    def __init__(self, topology: Topology, settings: Settings, schema: Schema) -> None:
        self.schema = schema
        if isinstance(settings.model, DeclaringModel):
            self.inventory: Inventory = copy.copy(settings.model.inventory)
        else:
            self.inventory = Inventory(settings.model, schema, settings.seed, settings.freeze)
        self.assignment = OptimizerAssignment(self.inventory.specs, settings.optimizers)
        # An optimizer that needs all of a table makes it dense.
        self.inventory.specs = self.assignment.specs
        self.wire_dtype = settings.transfer_dtype if topology.is_distributed else None
        self.tables = [spec for spec in self.inventory.specs if spec.is_embedding]
        # Keyed tables have no size until they have been trained, so they count as large.
        self.is_large = any(spec.keying for spec in self.tables) or (
            sum(spec.bytes for spec in self.tables) > SMALL_EMBEDDING_BYTES
        )
        # What a delta must share with its parent. None where changed rows are not tracked.
        self.layout_hash = None
        if self.is_large or settings.cadence.tracks_changes:
            self.layout_hash = stable_seed(0, repr((self.inventory.specs, self.assignment.slots)))
        self.has_updates = bool(settings.update_secs)
        shared = [
            self.layout_hash,
            repr(self.inventory.specs),
            repr((self.assignment.patterns, self.assignment.slots)),
            settings.mode,
            repr(settings.transfer_dtype),
            len(topology.ps),
            *(update.digest for update in self.assignment.updates),
            *(each.name for update in self.assignment.updates for each in update.variables),
            *(spec.name for spec in self.inventory.specs if spec.constraint),
        ]
        self.name = hashlib.blake2b(json.dumps(shared).encode(), digest_size=8).hexdigest()

    def notes(self, slots_began: Mapping[str, int]) -> list[Entry]:
        """What each checkpoint holds besides its values and its position."""
        numbers = {contents.SLOTS_BEGAN + name: step for name, step in slots_began.items()}
        if self.layout_hash is not None:
            numbers[contents.LAYOUT_HASH] = self.layout_hash
        return [*self._schema_entries, *(integers(name, value) for name, value in numbers.items())]

    def has_large_tables(self, chain: Chain) -> bool:
        saved = (chain.base.tensors[spec.name] for spec in self.tables)
        return sum(table.bytes for table in saved) > SMALL_EMBEDDING_BYTES

    def store(
        self, home_of: Callable[[VariableSpec], Home], slots_began: Mapping[str, int]
    ) -> Store:
        """Adds the variables to the default graph, with their optimizers."""
        optimizations = self.assignment.optimizations(slots_began)
        tracks = self.layout_hash is not None
        specs, updates = self.inventory.specs, self.assignment.updates
        return Store(specs, home_of, optimizations, updates=updates, tracks=tracks)

    @functools.cached_property
    def _schema_entries(self) -> list[Entry]:
        return contents.schema_entries(self.schema)
