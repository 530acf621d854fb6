"""Scores the checkpoints of a run from outside its training tasks."""

import logging
from collections.abc import Callable

from trainer.base.graphs import ConfigProto
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain, Damaged
from trainer.evaluation.scorer import Scorer
from trainer.evaluation.scoring import Scores
from trainer.run.data import RunData
from trainer.run.directory import RunDir
from trainer.run.settings import Settings
from trainer.sources.files import NoRows
from trainer.sources.from_files import continued
from trainer.sources.identity import Gone
from trainer.tracing.inventory import Inventory

_log = logging.getLogger(__name__)


class StandaloneScorer:
    """Scores one run's checkpoints in this process, each on the evaluation set of its part."""

    def __init__(
        self, settings: Settings, run_dir: RunDir, config: ConfigProto, tower: str
    ) -> None:
        record = run_dir.require_record()
        continued(record.schema, settings.train_data, settings.eval_data)
        self._settings, self._run_dir = settings, run_dir
        self._catalog, self._config, self._tower = Catalog(run_dir.manifests()), config, tower
        self._data = RunData(settings, record, settings.growing_source())
        self._inventory = Inventory(settings.model, record.schema, settings.seed)
        self._scorer: Scorer | None = None
        self._unreadable: set[int] = set()
        self._without_rows: set[int] = set()

    def score(self, chain: Chain, check: Callable[[], None]) -> Scores:
        number = chain.position.part
        source = self._data.evaluation(self._run_dir.parts(number + 1)[: number + 1])
        chain.check_fits(self._inventory.specs)
        if not self._scorer or self._scorer.is_closed or self._scorer.source is not source:
            self.close()
            self._scorer = Scorer(
                self._settings, source, self._inventory, self._config, self._tower
            )
        return self._scorer.score(chain, check)

    def try_score(self, step: int, check: Callable[[], None]) -> Scores | None:
        """Scores a step. Returns None for a checkpoint that is damaged, pruned or has no rows."""
        try:
            if step not in self._without_rows:
                return self.score(self._catalog.open(step), check)
        except (NoRows, Gone):
            self._without_rows.add(step)
        except Damaged as error:
            if step not in self._unreadable and step in self._catalog.steps():
                self._unreadable.add(step)
                _log.warning("%s", error)
        return None

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()
