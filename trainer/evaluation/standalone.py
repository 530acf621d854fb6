"""Scores the checkpoints of a run from outside its training tasks."""

import logging
from collections.abc import Callable

import tensorflow as tf

from trainer.checkpoints.catalog import Catalog, Checkpoint
from trainer.errors import ConfigError
from trainer.evaluation.scorer import Scorer, Scores
from trainer.run.directory import RunDir
from trainer.run.settings import Settings
from trainer.variables.inventory import Inventory

_log = logging.getLogger(__name__)


class StandaloneScorer:
    def __init__(self, settings: Settings, run_dir: RunDir, catalog: Catalog, tower: str) -> None:
        if settings.eval_data is None:
            raise ConfigError("There is nothing to evaluate on. Set Trainer.eval_data.")
        schema = run_dir.require_record().schema
        self._catalog = catalog
        self._inventory = Inventory(settings.model, schema, settings.seed)
        self._scorer = Scorer(settings, schema, self._inventory, catalog.config, tower)
        self._unreadable: set[int] = set()

    def score(self, checkpoint: Checkpoint, check: Callable[[], None]) -> Scores:
        checkpoint.check_fits(self._inventory.specs)
        return self._scorer.score(checkpoint, check)

    def try_score(self, step: int, check: Callable[[], None]) -> Scores | None:
        """None for a checkpoint that is damaged, or that the master has pruned meanwhile."""
        try:
            checkpoint = self._catalog.open(step, verify=False)
        except Exception as error:  # A damaged file raises anything.
            self._skip(step, error)
            return None
        try:
            return self.score(checkpoint, check)
        except (
            tf.errors.NotFoundError,
            tf.errors.DataLossError,
            tf.errors.OutOfRangeError,
        ) as error:
            self._skip(step, error)
            return None

    def close(self) -> None:
        self._scorer.close()

    def _skip(self, step: int, error: Exception) -> None:
        if step not in self._unreadable and step in self._catalog.steps():
            self._unreadable.add(step)
            _log.warning(
                "The checkpoint of step %d cannot be read (%s).", step, type(error).__name__
            )
