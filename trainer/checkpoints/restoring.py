"""Fills the variables from a chain, whatever cluster or optimizer wrote it."""

from collections.abc import Sequence

import tensorflow as tf

from trainer.base.threads import side_by_side
from trainer.checkpoints.checkpoint import Chain, Checkpoint, Damaged
from trainer.checkpoints.groups import GroupLoader
from trainer.checkpoints.reading import ChainReader


def restore(groups: Sequence[GroupLoader], chain: Chain) -> None:
    """Loads each group. Reading checks every checksum. Slots that the chain lacks start afresh."""
    reader = ChainReader(chain)
    try:
        for group in groups:
            group.begin(reader)
            for checkpoint in (chain.base, *chain.deltas) if group.tables else ():
                _load_rows(group, reader, checkpoint)
                group.finish(reader, checkpoint)
    except (OSError, tf.errors.DataLossError, tf.errors.OutOfRangeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.message
        raise Damaged(
            f"{reader.prefix} cannot be restored: {cause}. Check that every task can read it."
        ) from None


def _load_rows(group: GroupLoader, reader: ChainReader, checkpoint: Checkpoint) -> None:
    """Has all the shards read at once. No row is in one checkpoint twice, so any order will do."""

    def load(share: int) -> None:
        for piece in reader.pieces(checkpoint, group.tables, share, group.shards):
            group.load(piece)

    side_by_side(load, group.shards)
