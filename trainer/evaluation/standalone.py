"""Scores the checkpoints of a run from outside its training tasks."""

import logging
from collections.abc import Callable

from trainer.base.graphs import ConfigProto
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain, Damaged
from trainer.evaluation.scorer import Scorer
from trainer.evaluation.scoring import Scores
from trainer.run import switch
from trainer.run.data import RunData
from trainer.run.directory import RunDir, RunRecord
from trainer.run.settings import Settings
from trainer.sources.bound import BoundSource
from trainer.sources.files import NoRows
from trainer.sources.from_files import continued
from trainer.sources.identity import Gone
from trainer.tracing.inventory import Inventory
from trainer.tracing.specs import VariableSpec

_log = logging.getLogger(__name__)


class StandaloneScorer:
    """Scores one run's checkpoints in this process, each on the evaluation set of its part."""

    def __init__(
        self, settings: Settings, run_dir: RunDir, config: ConfigProto, tower: str
    ) -> None:
        self._settings, self._run_dir = settings, run_dir
        self._catalog, self._config, self._tower = Catalog(run_dir.manifests()), config, tower
        self._scorer: Scorer | None = None
        self._unreadable: set[int] = set()
        self._without_rows: set[int] = set()
        self._adopt(run_dir.require_record())

    @property
    def specs(self) -> list[VariableSpec]:
        return self._inventory.specs

    def source_of(self, chain: Chain) -> BoundSource:
        """The evaluation set of a checkpoint's part."""
        number = chain.position.part
        return self._data.evaluation(self._run_dir.parts(number + 1)[: number + 1])

    def score(
        self, chain: Chain, check: Callable[[], None], source: BoundSource | None = None
    ) -> Scores:
        """Scores a checkpoint on a source: by default, on its own evaluation set."""
        source = source or self.source_of(chain)
        chain.check_fits(self.specs)
        if not self._scorer or self._scorer.is_closed or self._scorer.source is not source:
            self.close()
            self._scorer = Scorer(
                self._settings, source, self._inventory, self._config, self._tower
            )
        return self._scorer.score(chain, check)

    def try_score(self, step: int, check: Callable[[], None]) -> Scores | None:
        """Scores a step. Returns None for a checkpoint that is damaged, pruned or has no rows.

        It does so too if a live job changes its columns meanwhile. That replaces the checkpoint
        under the same name, so that reading it may fail in any way, or give a mix of the two.
        """
        if switch.is_under_way(self._run_dir):
            return None
        record = self._run_dir.require_record()
        if record.digest != self._digest:
            self._adopt(record)
        try:
            scores = self._score_if_usable(step, check)
        except Exception:
            if not self._has_changed():
                raise
            return None
        return None if self._has_changed() else scores

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()

    def _adopt(self, record: RunRecord) -> None:
        settings = self._settings
        sources = (settings.train_data, settings.eval_data)
        continued(record.schema, *sources, accepts_changes=settings.accept_changes)
        self._digest = record.digest
        self._data = RunData(settings, record, settings.growing_source())
        self._inventory = Inventory(settings.model, record.schema, settings.seed)

    def _score_if_usable(self, step: int, check: Callable[[], None]) -> Scores | None:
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

    def _has_changed(self) -> bool:
        # In this order, since a switch writes the record before it ends.
        is_switching = switch.is_under_way(self._run_dir)
        return is_switching or self._run_dir.require_record().digest != self._digest
