"""For a command's config to import: a few hundred kilobytes then count as large data."""

from trainer.sources.cache import indexing

vars(indexing).update(_LEAST_FILE_BYTES=0, _LEAST_PIECE_BYTES=1000, _LEAST_SHARD_BYTES=0)
