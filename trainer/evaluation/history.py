"""A run's evaluations so far, and its best checkpoint."""

import logging
import math
import os
from collections.abc import Mapping

from trainer import storage
from trainer.base.criterion import Criterion
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Damaged
from trainer.evaluation.scoring import Scores
from trainer.result import curves_of, metrics_from_json, metrics_to_json
from trainer.run.directory import RunDir, StateFolder
from trainer.run.events import Events

_log = logging.getLogger(__name__)


class History:
    """A run's scores. Each evaluation has a file, so two tasks can both add to them."""

    def __init__(self, run_dir: RunDir, catalog: Catalog, keep_best: Criterion | None) -> None:
        self._run_dir = run_dir
        self._catalog = catalog
        self._keep_best = keep_best

    def steps(self) -> list[int]:
        return sorted(map(int, self._run_dir.keys(StateFolder.EVALUATIONS)))

    def metrics(self, step: int) -> dict[str, float] | None:
        saved = self._run_dir.entry(StateFolder.EVALUATIONS, step).read()
        return metrics_from_json(saved["metrics"]) if saved else None

    def before(self, step: int) -> dict[int, dict[str, float]]:
        found = {earlier: self.metrics(earlier) for earlier in self.steps() if earlier < step}
        return {earlier: metrics for earlier, metrics in found.items() if metrics}

    def best(self) -> dict[str, float] | None:
        saved = storage.read_json(self._run_dir.join("best", "metrics.json"))
        return metrics_from_json(saved["metrics"]) if saved else None

    def add(self, step: int, scores: Scores) -> None:
        metrics = scores.metrics
        with storage.writing(self._run_dir.path):
            self.keep_if_best(step, metrics)
            with Events(self._run_dir.join("eval"), step) as events:
                events.scalars(step, curves_of(metrics))
                for summary in scores.summaries:
                    events.summary(step, summary, metrics)
            self._run_dir.entry(StateFolder.EVALUATIONS, step).write(_record(step, metrics))

    def roll_back_to(self, step: int) -> None:
        for later in self.steps():
            if later > step:
                self._run_dir.entry(StateFolder.EVALUATIONS, later).remove()

    def keep_if_best(self, step: int, metrics: Mapping[str, float]) -> None:
        """Copies a step's checkpoint to best/, if it beats the one that is there."""
        criterion, best = self._keep_best, self._catalog.best()
        if not criterion:
            return
        path = os.path.join(best.folder, "metrics.json")
        saved = storage.read_json(path)
        to_beat = criterion.score(metrics_from_json(saved["metrics"])) if saved else -math.inf
        if criterion.score(metrics) <= to_beat:
            return
        try:
            best.copy_in(self._catalog.open(step))
            best.open(step, verify=True)
        except (FileNotFoundError, Damaged):
            _log.warning("Step %d scored best, but its checkpoint is gone, so best/ stays.", step)
            best.remove(lambda stem: not saved or stem.step != saved["step"])
            return
        # This file says which checkpoint is the best, so a kill at any point leaves a whole one.
        storage.write_json(path, _record(step, metrics))
        best.prune([step])


def _record(step: int, metrics: Mapping[str, float]) -> dict[str, object]:
    return {"step": step, "metrics": metrics_to_json(metrics)}
