"""Importing this spares jobs their wait for files that a test has only just written."""

from trainer.sources import file_parts

SETTLE_SECS = vars(file_parts)["_SETTLE_SECS"]
vars(file_parts).update(_SETTLE_SECS=0.0)
