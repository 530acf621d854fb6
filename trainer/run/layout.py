"""A run's variables and how they are stored, which its data has no part in."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence

from trainer.base.hashing import stable_seed
from trainer.checkpoints import meaning
from trainer.checkpoints.bundle import Entry, number
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.checkpoints.deltas import KINSHIP
from trainer.cluster.topology import Topology
from trainer.run.settings import Settings
from trainer.schema import Schema
from trainer.variables.group import Home
from trainer.variables.inventory import Inventory
from trainer.variables.optimization import Assignment
from trainer.variables.rows import MOST_ROWS
from trainer.variables.store import SMALL_EMBEDDING_BYTES, Store


class Layout:
    """Builds the model once. Tasks whose `name` is the same can share weights."""

    def __init__(self, topology: Topology, settings: Settings, schema: Schema) -> None:
        self.schema = schema
        self.inventory = Inventory(settings.model, schema, settings.seed, settings.freeze)
        self.assignment = Assignment(self.inventory.specs, settings.optimizers)
        # An optimizer that changes every row of a table makes it dense.
        self.inventory.specs = self.assignment.specs
        self._wire_dtype = settings.transfer_dtype if topology.is_distributed else None
        self._has_ps = bool(topology.ps)
        tables = [spec for spec in self.inventory.specs if spec.is_embedding]
        is_wanted = settings.cadence.asks_for_deltas or any(spec.keying for spec in tables)
        is_wanted |= sum(spec.bytes for spec in tables) > SMALL_EMBEDDING_BYTES
        rows = sum(spec.shape[0] for spec in tables) // max(len(topology.ps), 1)
        # None where there can be no deltas. See KINSHIP.
        self.kinship = None
        if is_wanted and rows < MOST_ROWS:
            self.kinship = stable_seed(0, repr((self.inventory.specs, self.assignment.slots)))
        shared = [
            self.kinship,
            repr(self.inventory.specs),
            repr((self.assignment.patterns, self.assignment.slots)),
            settings.mode,
            repr(settings.transfer_dtype),
            len(topology.ps),
            *(spec.name for spec in self.inventory.specs if spec.constraint),
        ]
        self.name = hashlib.blake2b(json.dumps(shared).encode(), digest_size=8).hexdigest()

    @functools.cached_property
    def notes(self) -> list[Entry]:
        """What each checkpoint holds besides its values and its position."""
        kinship = [] if self.kinship is None else [number(KINSHIP, self.kinship)]
        return [*meaning.entries(self.schema), *kinship]

    def has_large_tables(self, checkpoint: Checkpoint) -> bool:
        names = (spec.name for spec in self.inventory.specs if spec.is_embedding)
        return sum(checkpoint.tensors[name].bytes for name in names) > SMALL_EMBEDDING_BYTES

    def store(self, devices: Sequence[str], slots_began: Mapping[str, int]) -> Store:
        home = Home(f"store_{self.name}", devices, self._wire_dtype, self._has_ps)
        optimizations = self.assignment.optimizations(slots_began)
        return Store(self.inventory.specs, home, optimizations, tracks=self.kinship is not None)
