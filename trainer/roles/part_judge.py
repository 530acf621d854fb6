"""Scores each part just before its turn, and decides whether it is trained."""

import logging
import shlex
import statistics
from collections.abc import Callable, Mapping

from trainer.base.graphs import Session
from trainer.diagnostics.parts import far_worse
from trainer.evaluation.scoring import Scoring
from trainer.pipeline.plan import Position
from trainer.result import curves_of, describe_metrics
from trainer.roles.part_schedule import PartSchedule
from trainer.run.directory import RunDir
from trainer.run.events import NEXT_PART, Events
from trainer.run.parts import PartRecord
from trainer.sources.taken import PartFiles

_log = logging.getLogger(__name__)
_RECENT_PARTS = 7


class PartJudge:
    """Applies Trainer.part_gate or, without one, warns of a part that looks wrong.

    A part that need not be scored whole is judged by a sample. `check` raises once scoring must
    end, and `alert` records what the gate has done.
    """

    def __init__(
        self,
        *,
        schedule: PartSchedule,
        run_dir: RunDir,
        scoring: Scoring,
        session: Session,
        events: Events,
        check: Callable[[], None],
        alert: Callable[[str], None],
    ) -> None:
        self._schedule = schedule
        self._gate = schedule.job.settings.part_gate
        self._run_dir = run_dir
        self._scoring = scoring
        self._session = session
        self._events = events
        self._check = check
        self._alert = alert

    def admits(self, origin: Position, *, may_reject: bool) -> bool:
        """Scores the part that begins at a position. One that fails the gate is set aside."""
        schedule = self._schedule
        part = schedule.parts[origin.part]
        source = schedule.job.data.open(part).source
        if schedule.is_scored_first(part):
            metrics = self._scoring.score(self._session, source, origin.step, self._check).metrics
            _log.info("Scored %s before training on it: %s.", part.name, describe_metrics(metrics))
            self._events.scalars(origin.step, curves_of(metrics, NEXT_PART))
            self._events.flush_soon()
            scores = {"metrics": metrics}
        else:
            metrics = self._scoring.sample(self._session, source, origin.step, self._check)
            scores = {"sample_metrics": metrics}
        self._check()
        schedule.amend(part.number, scored_step=origin.step, **scores)
        is_admitted = True
        if may_reject and schedule.awaits_gate(origin):
            is_admitted = self._pass_gate(part, metrics)
        elif not self._gate:
            self._warn(part, metrics)
        schedule.write()
        return is_admitted

    def _pass_gate(self, part: PartRecord, metrics: Mapping[str, float]) -> bool:
        gate, objection = self._gate, ""
        assert gate
        if gate.can_judge(metrics):
            scores = [gate.criterion.score(m) for m in self._recent(part) if gate.can_judge(m)]
            usual = statistics.median(scores) if scores else None
            objection = gate.objection(metrics, usual, "that of the recent parts")
        else:
            name = gate.criterion.name
            _log.warning("The gate cannot judge %s, whose %s is undefined.", part.name, name)
            self._warn(part, metrics)
        if not objection:
            self._schedule.amend(part.number, has_passed=True)
            return True
        message = (
            f"The gate has rejected {part.name}: {objection}. It was not trained. Mend it, or set "
            f"Trainer.accept_parts = {[part.name]} to train it as it is."
        )
        _log.warning("%s", message)
        self._alert(message)
        self._schedule.reject(part.number, objection)
        return False

    def _warn(self, part: PartRecord, metrics: Mapping[str, float]) -> None:
        objection = far_worse(metrics, self._recent(part))
        self._schedule.amend(part.number, objection=objection)
        if objection:
            flags = [f"--train_dir={self._run_dir.path}", f"--without={part.name}"]
            is_several = len(PartFiles.of(part.part).files) > 1
            _log.warning(
                "%s scores far worse than the parts before it: %s. It is trained all the same. If "
                "its data is bad, undo that with `python -m trainer rollback %s`.%s A "
                "Trainer.part_gate would set such a part aside.",
                *(part.name, objection, shlex.join(flags)),
                " --without also takes just one of its files." if is_several else "",
            )

    def _recent(self, part: PartRecord) -> list[Mapping[str, float]]:
        """The scores of the last few parts before one. No trained model scored the run's first."""
        earlier = self._schedule.parts[max(part.number - _RECENT_PARTS, 1) : part.number]
        return [each.metrics or each.sample_metrics for each in earlier]
