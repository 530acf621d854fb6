"""The evaluator: scores the newest checkpoint, again and again, until the job ends."""

import functools
import logging
from collections.abc import Mapping

from trainer.checkpoints.catalog import Catalog
from trainer.coordination.member import Member
from trainer.coordination.work import Work
from trainer.evaluation.history import History
from trainer.evaluation.reviewer import Reviewer
from trainer.result import describe_metrics
from trainer.roles.attempts import Attempts, Runtime
from trainer.roles.worker import unprepared

_log = logging.getLogger(__name__)


def follow(member: Member, runtime: Runtime) -> None:
    settings, attempts = member.settings, Attempts(member, runtime)
    member.wait_for(functools.partial(unprepared, member))
    catalog = Catalog(member.run_dir.path, runtime.config)
    history = History(member.run_dir, catalog, settings.keep_best)
    reviewer = attempts.run(lambda _: Reviewer(settings, member.run_dir, catalog), lambda: None)

    def evaluate(step: int, work: Work[None]) -> None:
        metrics: Mapping[str, float] | None = reviewer.try_score(step, work.check)
        work.check()
        if metrics:
            history.add(step, metrics)
            _log.info("Evaluated step %s: %s.", f"{step:,}", describe_metrics(metrics))

    while not member.signal:
        step = max(catalog.steps(), default=0)
        if step and not history.metrics(step):
            member.heartbeat.announce(state="evaluating", step=step)
            attempts.run(functools.partial(evaluate, step), lambda: None)
            member.heartbeat.announce(state="waiting")
        member.pause()
        member.wait_for(lambda: member.absent([member.topology.master]))
    raise member.stopped()
