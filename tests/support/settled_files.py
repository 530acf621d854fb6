"""Importing this spares jobs their wait for files that a test has only just written."""

from trainer.roles import intake

SETTLE_SECS = vars(intake)["_SETTLE_SECS"]
vars(intake).update(_SETTLE_SECS=0.0)
