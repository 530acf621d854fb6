"""Puts an earlier checkpoint's values into a run's newest, which keeps its place in the data."""

import os

from trainer import storage
from trainer.checkpoints import bundle
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import BOOKKEEPING, Checkpoint, bookkeeping
from trainer.pipeline.plan import Position


def rewind(catalog: Catalog, position: Position, earlier: Checkpoint) -> None:
    """Replaces the checkpoint at `position`. If this is cut short, it can be done again."""
    config, step = catalog.config, earlier.position.step
    if step not in catalog.steps():
        # The run then has a checkpoint at every moment.
        source = Catalog(os.path.dirname(earlier.prefix), config)
        for name in source.files(step):
            storage.copy(os.path.join(source.folder, name), os.path.join(catalog.folder, name))
    reader = bundle.Reader(earlier.prefix, config)
    tensors = (tensor for name, tensor in reader.tensors.items() if name not in BOOKKEEPING)
    with bundle.draft(catalog.folder) as draft:
        draft.write(((part, reader.read(part)) for t in tensors for part in t.slices()), config)
        draft.write(bookkeeping(position, draft.names), config)
        catalog.remove_files(lambda found: found == position.step)
        catalog.publish(draft, position.step, keep=1, spare=catalog.steps())
