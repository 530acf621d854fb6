"""Makes the whole exports that fall due while a job with updates is training."""

from collections.abc import Callable

from trainer.base.threads import apart
from trainer.checkpoints.saver import Saver
from trainer.loop.progress_tracker import Meter
from trainer.loop.steps import Observer, Tick
from trainer.roles.evaluations import Evaluations, Outcome
from trainer.roles.publisher import Publisher


class PeriodicExport(Observer):
    """Saves, evaluates and exports between two steps. The master trains nothing meanwhile."""

    def __init__(
        self,
        *,
        publisher: Publisher,
        evaluations: Evaluations,
        saver: Saver,
        meter: Meter,
        export: Callable[[Outcome], None],
        is_last: Callable[[int], bool],
        check: Callable[[], None],
    ) -> None:
        self._publisher = publisher
        self._evaluations = evaluations
        self._saver = saver
        self._meter = meter
        self._export = export
        self._is_last = is_last
        self._check = check

    def after(self, tick: Tick) -> None:
        if not self._publisher.is_export_due(tick.step) or self._is_last(tick.step):
            return
        evaluations, saver = self._evaluations, self._saver
        step = saver.save(for_export=True).step
        evaluations.reserved = [step]
        saver.wait()
        outcome = evaluations.interim(evaluations.catalog.open(step), self._check)
        apart(lambda: self._export(outcome), self._check)
        evaluations.reserved = []
        self._meter.restart()
