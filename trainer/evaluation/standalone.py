"""Scores the checkpoints of a run from outside its training tasks."""

import logging
from collections.abc import Callable

from trainer.checkpoints.catalog import Catalog, Checkpoint, Damaged
from trainer.evaluation.data import evaluation_source
from trainer.evaluation.scorer import Scorer, Scores
from trainer.run.directory import RunRecord
from trainer.run.settings import Settings
from trainer.variables.inventory import Inventory

_log = logging.getLogger(__name__)


class StandaloneScorer:
    def __init__(self, settings: Settings, record: RunRecord, catalog: Catalog, tower: str) -> None:
        source = evaluation_source(settings, record)
        self._catalog = catalog
        self._inventory = Inventory(settings.model, record.schema, settings.seed)
        self._scorer = Scorer(settings, source, self._inventory, catalog.config, tower)
        self._unreadable: set[int] = set()

    def score(self, checkpoint: Checkpoint, check: Callable[[], None]) -> Scores:
        checkpoint.check_fits(self._inventory.specs)
        return self._scorer.score(checkpoint, check)

    def try_score(self, step: int, check: Callable[[], None]) -> Scores | None:
        """None for a checkpoint that is damaged, or that the master has pruned meanwhile."""
        try:
            return self.score(self._catalog.open(step, verify=False), check)
        except Damaged as error:
            if step not in self._unreadable and step in self._catalog.steps():
                self._unreadable.add(step)
                _log.warning("%s", error)
            return None

    def close(self) -> None:
        self._scorer.close()
