"""The master's side of evaluation: when it happens, who does it, and what hooks make of it."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from trainer import hooks, storage
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.saver import Saver
from trainer.cluster.topology import cpu_of, device_of
from trainer.coordination.heartbeat import Beat
from trainer.diagnostics.result import result_warnings
from trainer.evaluation.export_gate import ExportGate
from trainer.evaluation.history import History
from trainer.evaluation.scorer import Scorer
from trainer.evaluation.scoring import Scores
from trainer.loop.progress_tracker import Meter
from trainer.loop.steps import Every, Observer, Tick
from trainer.pipeline.plan import Position
from trainer.result import describe_metrics
from trainer.roles.exporting import note_for
from trainer.roles.part_schedule import PartSchedule
from trainer.roles.runtime import Runtime
from trainer.run.directory import RunDir
from trainer.run.exports import ExportNote
from trainer.run.progress import Progress
from trainer.sources.bound import BoundSource
from trainer.sources.files import NoRows
from trainer.sources.identity import Gone

_log = logging.getLogger(__name__)
_DEFAULT_SECS = 600.0
_DELIVERY_SECS = 0.5


class Outcome(NamedTuple):
    """The weights that a result is about. The `note` has their scores."""

    chain: Chain
    note: ExportNote
    is_chosen: bool  # by those scores
    objection: str  # of the export gate
    warnings: list[str]


class Evaluations:
    """Scores checkpoints, or waits for the evaluator to, and passes the scores to hooks.

    `evaluator` gives that task's heartbeat while it is alive. `on_start` is called whenever this
    task begins to score, and `stop` ends the job for a hook.
    """

    def __init__(
        self,
        *,
        schedule: PartSchedule,
        runtime: Runtime,
        run_dir: RunDir,
        catalog: Catalog,
        progress: Progress,
        evaluator: Callable[[], Beat | None],
        on_start: Callable[[], None],
        stop: Callable[[object, int], None],
    ) -> None:
        job = schedule.job
        self.catalog = catalog
        self.history = History(run_dir, catalog, job.settings.best_by)
        self.plateau = schedule.plateau
        self.reserved: list[int] = []
        # Large tables are scored where they are trained, so that no worker holds them.
        is_remote = job.layout.is_large and schedule.has_evaluation_rows
        self.servers = runtime.mode.servers if is_remote else []
        self._schedule = schedule
        self._runtime = runtime
        self._job = job
        self._progress = progress
        self._evaluator = evaluator
        self._on_start = on_start
        self._stop = stop
        self._hooks = job.settings.hooks_with("after_evaluation")
        self._delivered = set(self.history.steps())
        self._scorer: Scorer | None = None
        self._export_gate = ExportGate(job.settings.export_gate, run_dir)

    def cadence(self) -> tuple[int | None, float | None]:
        """The steps and the seconds between evaluations."""
        settings = self._job.settings
        if not self._schedule.has_evaluation_rows:
            return None, None
        if self.plateau:
            return settings.eval_steps or self.plateau.period(self._epoch_steps), settings.eval_secs
        if settings.eval_steps or settings.eval_secs:
            return settings.eval_steps, settings.eval_secs
        if self._hooks or settings.keep_best:
            return self._epoch_steps, None
        return None, _DEFAULT_SECS

    def has_evaluator(self) -> bool:
        return self._evaluator() is not None

    def in_use(self) -> list[int]:
        """The steps of the checkpoints that this task or the evaluator may be reading."""
        beat = self._evaluator()
        theirs = [*self.catalog.steps()[-1:], *filter(None, [beat.step])] if beat else []
        return [*self.reserved, *theirs]

    def evaluate(self, chain: Chain, check: Callable[[], None]) -> Mapping[str, float]:
        scores = self._score(chain, self._source(chain), check)
        # Hooks come first: a master killed between the two evaluates again, and misses no stop.
        self._deliver(chain.step, chain.position.examples, scores.metrics)
        self.history.add(chain.step, scores)
        return scores.metrics

    def deliver_news(self) -> None:
        """Passes on what the evaluator has scored since the last call."""
        for step in sorted(set(self.history.steps()) - self._delivered):
            metrics = self.history.metrics(step)
            if metrics:
                self._deliver(step, self._progress.examples, metrics)

    def deliver_part_scores(self, position: Position) -> None:
        """Gives hooks each new part's scores as evaluations, if no rows are held out."""
        is_wanted = self._hooks and self._job.settings.eval_data is not None
        if is_wanted and not (self._schedule.has_evaluation_rows or position.frontier):
            parts = self._schedule.parts[: position.part + 1]
            if parts[-1].metrics:
                history = [part.metrics for part in parts if part.metrics]
                self._call_hooks(position.step, position.examples, history)

    def final(self, chain: Chain, check: Callable[[], None]) -> Outcome:
        """Scores the last checkpoint, chooses between it and any best one, and asks the gate."""
        metrics = self.scores_of(chain, check)
        best = self.history.best() if self.plateau else None
        if best:
            chain, metrics = self.catalog.choose("best"), best
        return self._outcome(chain, metrics, bool(best), check)

    def interim(self, chain: Chain, check: Callable[[], None]) -> Outcome:
        """Asks any gate about a checkpoint from the middle of training. No hook hears of it."""
        metrics = self.history.metrics(chain.step) or {}
        if self._job.settings.export_gate and not metrics:
            with contextlib.suppress(NoRows, Gone):
                metrics = self._score(chain, self._source(chain), check).metrics
        return self._outcome(chain, metrics, False, check)

    def _outcome(
        self, chain: Chain, metrics: Mapping[str, float], is_chosen: bool, check: Callable[[], None]
    ) -> Outcome:
        source, warnings = None, []
        if metrics:
            with contextlib.suppress(Gone):
                source = self._source(chain)
                warnings = [*result_warnings(metrics, source, self._job.settings.model)]
        note = note_for(chain, self._job.record, metrics, source)
        objection = self._export_gate.objection(
            note,
            self._job.inventory.specs,
            lambda other: self._score(other, source, check).metrics if source else {},
        )
        return Outcome(chain, note, is_chosen, objection, warnings)

    def scores_of(self, chain: Chain, check: Callable[[], None]) -> Mapping[str, float]:
        """Gets a checkpoint's scores from the evaluator, if it is there and quick enough."""
        step, settings = chain.step, self._job.settings
        if not self._schedule.has_evaluation_rows:
            return {}
        try:
            if not self.history.metrics(step):
                self._source(chain)
        except (NoRows, Gone) as error:
            if not chain.position.part:
                _log.warning("Step %s is not evaluated: %s", f"{step:,}", error)
            return {}
        deadline = time.monotonic() + settings.startup_timeout_secs
        while self.has_evaluator() and not self.history.metrics(step):
            check()
            if time.monotonic() > deadline:
                _log.warning("The evaluator has not scored step %d, so the master will.", step)
                break
            time.sleep(0.05)
        self.deliver_news()
        return self.history.metrics(step) or self.evaluate(chain, check)

    def close(self) -> None:
        scorer, self._scorer = self._scorer, None
        if scorer:
            scorer.close()

    @property
    def _epoch_steps(self) -> int:
        return -(-self._schedule.parts[-1].rows // self._job.settings.batch_size)

    def _source(self, chain: Chain) -> BoundSource:
        return self._job.data.evaluation(self._schedule.parts[: chain.position.part + 1])

    def _score(self, chain: Chain, source: BoundSource, check: Callable[[], None]) -> Scores:
        self._on_start()
        if self._scorer and self._scorer.source is not source:
            self.close()
        # An evaluation that is given up on may never return its scorer.
        scorer, self._scorer = self._scorer or self._new_scorer(source), None
        try:
            scores = scorer.score(chain, check)
            check()
        except BaseException:
            scorer.close()
            raise
        if self.servers:
            scorer.close()
        else:
            self._scorer = scorer
        return scores

    def _new_scorer(self, source: BoundSource) -> Scorer:
        job, runtime = self._job, self._runtime
        scorer = functools.partial(Scorer, job.settings, source, job.inventory, runtime.config)
        tower = runtime.towers[0]
        if self.servers:
            return scorer(tower, target=runtime.target, shards=[*map(cpu_of, self.servers)])
        return scorer(tower.removeprefix(device_of(job.topology.task)))

    def _deliver(self, step: int, examples: int, metrics: Mapping[str, float]) -> None:
        self._delivered.add(step)
        _log.info("Evaluated step %s: %s.", f"{step:,}", describe_metrics(metrics))
        if self.plateau:
            history = {**self.history.before(step), step: metrics}
            if self.plateau.is_reached(history, self._epoch_steps):
                self._stop(self.plateau, step)
        if self._hooks:
            self._call_hooks(step, examples, [*self.history.before(step).values(), metrics])

    def _call_hooks(self, step: int, examples: int, history: Sequence[Mapping[str, float]]) -> None:
        for hook in self._hooks:
            report = hooks.Report(
                step=step,
                examples=examples,
                loss=math.nan if self._progress.loss is None else self._progress.loss,
                is_master=True,
                metrics=dict(history[-1]),
                history=[*map(dict, history)],
                on_stop=functools.partial(self._stop, hook, step),
            )
            hook.after_evaluation(report)


class PeriodicEvaluation(Observer):
    """Takes a checkpoint when an evaluation is due, and scores it unless an evaluator will."""

    def __init__(
        self,
        evaluations: Evaluations,
        saver: Saver,
        meter: Meter,
        step: int,
        is_last: Callable[[int], bool],
        check: Callable[[], None],
    ) -> None:
        self._evaluations = evaluations
        self._saver = saver
        self._meter = meter
        self._is_last = is_last
        self._check = check
        self._every = Every(step, *evaluations.cadence())
        self._news = Every(step, None, _DELIVERY_SECS)
        period, _ = evaluations.cadence()
        metrics = evaluations.history.metrics(step)
        if evaluations.plateau and metrics:
            # The run may have come this far with a target, and so with no best/.
            with storage.writing(evaluations.catalog.folder):
                evaluations.history.keep_if_best(step, metrics)
        # The master was killed between this checkpoint and its evaluation.
        if period and step and step % period == 0 and not metrics:
            self._evaluate()

    def limit(self, step: int) -> int | None:
        return self._every.next_step

    def after(self, tick: Tick) -> None:
        if self._every.is_due(tick.step) and not self._is_last(tick.step):
            self._every = Every(self._evaluate(), *self._evaluations.cadence())
        if self._news.is_due(tick.step) and self._evaluations.has_evaluator():
            self._news.restart(tick.step)
            self._evaluations.deliver_news()

    def _evaluate(self) -> int:
        evaluations = self._evaluations
        # A small table would be trained far past its best in the time that one evaluation takes.
        with self._saver.holding() if evaluations.plateau else contextlib.nullcontext():
            step = self._saver.save().step
            if evaluations.plateau or not evaluations.has_evaluator():
                evaluations.reserved = [step]
                self._saver.wait()
                evaluations.scores_of(evaluations.catalog.open(step), self._check)
                self._meter.restart()
                evaluations.reserved = []
        return step
