"""How a package on top of the trainer takes part in a job."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Protocol

from trainer.base.graphs import Session
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.hooks import Hook
from trainer.loop.steps import Observer
from trainer.run.events import Events
from trainer.updates.base import Updates


@dataclasses.dataclass(frozen=True)
class Controls:
    """What an extension may do in one generation. Only the master has `save` and `events`.

    `save` writes an ordinary checkpoint, and waits for it.
    """

    session: Session
    stop: Callable[[Hook, int], None]
    save: Callable[[], Chain] | None = None
    events: Events | None = None


class Extension(Protocol):
    """It brings its own data and summaries. To the trainer, each of its batches is one row."""

    def prepare(self, catalog: Catalog) -> None:
        """Makes the directory a run that can be resumed. The master calls it first of all."""

    def kept_steps(self) -> Collection[int]:
        """The steps of checkpoints that must not be pruned."""

    def build(self, updates: Updates) -> Callable[[Controls], Observer]:
        """Adds to a generation's graph. What it returns is called once the weights are there."""
