"""A distributed trainer for TensorFlow that survives the loss of any process."""

import os

import lazy_loader

# TensorFlow reads these once, as it is imported. On gs://, it would otherwise cache a file's length
# for 5 s, and fill a buffer of 64 MiB for the smallest read.
os.environ.setdefault("GCS_STAT_CACHE_MAX_AGE", "0")
os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "4")

# The names in __init__.pyi load on first use: TensorFlow takes seconds, and `--help` must not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
