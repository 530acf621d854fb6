"""The master's side of evaluation: when it happens, who does it, and what hooks make of it."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from trainer import hooks, storage
from trainer.checkpoints.bundle import SLICE_BYTES
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Checkpoint
from trainer.cluster.topology import EVALUATOR, cpu_of, device_of
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.diagnostics import result as result_doubts
from trainer.evaluation.history import History
from trainer.evaluation.scorer import Scorer
from trainer.loop.accounts import Meter
from trainer.loop.saver import Saver
from trainer.loop.steps import Every, Observer, Tick
from trainer.pipeline.plan import Position
from trainer.result import describe_metrics
from trainer.roles.course import Course
from trainer.roles.runtime import Runtime
from trainer.run.progress import Progress
from trainer.sources.bound import BoundSource
from trainer.sources.files import NoRows
from trainer.sources.identity import Gone

_log = logging.getLogger(__name__)
_DEFAULT_SECS = 600.0
_DELIVERY_SECS = 0.5


class Outcome(NamedTuple):
    checkpoint: Checkpoint
    metrics: Mapping[str, float]
    is_chosen: bool  # by those metrics
    doubts: list[str]


class Evaluations:
    def __init__(
        self,
        presence: TaskPresence,
        runtime: Runtime,
        course: Course,
        catalog: Catalog,
        progress: Progress,
        stop: Callable[[object, int], None],
    ) -> None:
        job = course.job
        self._course = course
        self.catalog = catalog
        self.history = History(presence.run_dir, catalog, job.settings.best_by)
        self._presence = presence
        self._runtime = runtime
        self._job = job
        self._progress = progress
        self._stop = stop
        self._hooks = job.settings.hooks_with("after_evaluation")
        self._delivered = set(self.history.steps())
        self._scorer: Scorer | None = None
        self.plateau = course.plateau
        self.reserved: list[int] = []
        tables = [spec for spec in job.inventory.specs if spec.is_embedding]
        large = sum(spec.bytes for spec in tables) > SLICE_BYTES or any(s.keying for s in tables)
        # Large embeddings are scored where they are trained, so that no worker holds them.
        self.ps = job.topology.ps if large and course.has_evaluation_rows else []

    def cadence(self) -> tuple[int | None, float | None]:
        settings = self._job.settings
        if not self._course.has_evaluation_rows:
            return None, None
        if self.plateau:
            return settings.eval_steps or self.plateau.period(self._epoch_steps), settings.eval_secs
        if settings.eval_steps or settings.eval_secs:
            return settings.eval_steps, settings.eval_secs
        if self._hooks or settings.keep_best:
            return self._epoch_steps, None
        return None, _DEFAULT_SECS

    def has_evaluator(self) -> bool:
        return self._presence.peers.beat(EVALUATOR) is not None

    def in_use(self) -> list[int]:
        """The steps of the checkpoints that this task or the evaluator may be reading."""
        beat = self._presence.peers.beat(EVALUATOR)
        theirs = [*self.catalog.steps()[-1:], *filter(None, [beat.step])] if beat else []
        return [*self.reserved, *theirs]

    def evaluate(self, checkpoint: Checkpoint, check: Callable[[], None]) -> Mapping[str, float]:
        step = checkpoint.position.step
        self._presence.heartbeat.announce(state=TaskState.EVALUATING)
        source = self._source(checkpoint)
        if self._scorer and self._scorer.source is not source:
            self.close()
        # An evaluation that is given up on may never return its scorer.
        scorer, self._scorer = self._scorer or self._new_scorer(source), None
        scores = scorer.score(checkpoint, check)
        check()
        if self.ps:
            scorer.close()
        else:
            self._scorer = scorer
        # Hooks come first: a master killed between the two evaluates again, and misses no stop.
        self._deliver(step, checkpoint.position.examples, scores.metrics)
        self.history.add(step, scores)
        return scores.metrics

    def deliver_news(self) -> None:
        """Passes on what the evaluator has scored since the last call."""
        for step in sorted(set(self.history.steps()) - self._delivered):
            if metrics := self.history.metrics(step):
                self._deliver(step, self._progress.examples, metrics)

    def deliver_part_scores(self, position: Position) -> None:
        """Where no rows are held out, the scores of each new part are the run's evaluations."""
        is_wanted = self._hooks and self._job.settings.eval_data is not None
        if is_wanted and not self._course.has_evaluation_rows:
            parts = self._course.parts[: position.part + 1]
            history = [part.metrics for part in parts if part.metrics]
            self._call_hooks(position.step, position.examples, history)

    def final(self, checkpoint: Checkpoint, check: Callable[[], None]) -> Outcome:
        """The weights that the job ends with."""
        metrics = self.scores_of(checkpoint, check)
        if best := self.plateau and self.history.best():
            checkpoint, metrics = self.catalog.choose("best"), best
        model = self._job.settings.model
        doubts: list[str] = []
        with contextlib.suppress(Gone):
            doubts += (
                result_doubts.doubts(metrics, self._source(checkpoint), model) if metrics else ()
            )
        return Outcome(checkpoint, metrics, bool(best), doubts)

    def scores_of(self, checkpoint: Checkpoint, check: Callable[[], None]) -> Mapping[str, float]:
        """From the evaluator, if it is there and quick enough."""
        step, settings = checkpoint.position.step, self._job.settings
        if not self._course.has_evaluation_rows:
            return {}
        try:
            if not self.history.metrics(step):
                self._source(checkpoint)
        except (NoRows, Gone) as error:
            if not checkpoint.position.part:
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
        return self.history.metrics(step) or self.evaluate(checkpoint, check)

    def close(self) -> None:
        scorer, self._scorer = self._scorer, None
        if scorer:
            scorer.close()

    @property
    def _epoch_steps(self) -> int:
        return -(-self._course.parts[-1].rows // self._job.settings.batch_size)

    def _source(self, checkpoint: Checkpoint) -> BoundSource:
        return self._job.data.evaluation(self._course.parts[: checkpoint.position.part + 1])

    def _new_scorer(self, source: BoundSource) -> Scorer:
        job, runtime = self._job, self._runtime
        scorer = functools.partial(Scorer, job.settings, source, job.inventory, runtime.config)
        tower = runtime.towers[0]
        if self.ps:
            return scorer(tower, target=runtime.target, shards=[*map(cpu_of, self.ps)])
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
        if evaluations.plateau and (metrics := evaluations.history.metrics(step)):
            # The run may have come this far with a target, and so with no best/.
            with storage.writing(evaluations.catalog.folder):
                evaluations.history.keep_if_best(step, metrics)
        # The master was killed between this checkpoint and its evaluation.
        if period and step and step % period == 0 and not evaluations.history.metrics(step):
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
            step = self._saver.save(last=False).step
            if evaluations.plateau or not evaluations.has_evaluator():
                evaluations.reserved = [step]
                with self._meter.paused():
                    self._saver.wait()
                    evaluations.scores_of(evaluations.catalog.open(step, verify=False), self._check)
                evaluations.reserved = []
        return step
