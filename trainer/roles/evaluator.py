"""The evaluator: scores the newest checkpoint, again and again, until the job ends."""

import functools
import logging

from trainer.base.threads import CancellableThread
from trainer.checkpoints.catalog import Catalog
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.evaluation.history import History
from trainer.evaluation.standalone import StandaloneScorer
from trainer.result import describe_metrics
from trainer.roles.preparation import agreed_record
from trainer.roles.recovery import FaultRecovery
from trainer.roles.runtime import Runtime

_log = logging.getLogger(__name__)


def follow(presence: TaskPresence, runtime: Runtime) -> None:
    settings, recovery = presence.settings, FaultRecovery(presence, runtime.mode)
    agreed_record(presence)
    catalog = Catalog(presence.run_dir.manifests())
    history = History(presence.run_dir, catalog, settings.best_by)
    scorer = recovery.attempt(
        lambda _: StandaloneScorer(settings, presence.run_dir, runtime.config, runtime.towers[0])
    )

    def evaluate(step: int, work: CancellableThread[None]) -> None:
        scores = scorer.try_score(step, work.check)
        work.check()
        if scores:
            history.add(step, scores)
            _log.info("Evaluated step %s: %s.", f"{step:,}", describe_metrics(scores.metrics))

    while not presence.signal:
        step = max(catalog.steps(), default=0)
        if (step or settings.goal.max_steps == 0) and not history.metrics(step):
            presence.heartbeat.announce(state=TaskState.EVALUATING, step=step)
            recovery.release_memory()
            recovery.attempt(functools.partial(evaluate, step))
            presence.heartbeat.announce(state=TaskState.WAITING)
        presence.pause(is_steady=True)
        presence.wait_for(lambda: presence.absent([presence.topology.master]))
    raise presence.stopped()
