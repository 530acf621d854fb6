"""For a command's config to import: a few hundred kilobytes then count as large data."""

from trainer.sources.cache import index as row_index

vars(row_index).update(_LEAST_FILE_BYTES=0, _LEAST_PIECE_BYTES=1000, _LEAST_SHARD_BYTES=0)
