"""Asynchronous training in which a worker sends and fetches while it computes another step."""

import collections
import time

from trainer.base.graphs import Session
from trainer.base.threads import CancellableThread
from trainer.coordination.generation import Generation
from trainer.pipeline.feeder import Replica
from trainer.run.job import Job
from trainer.updates.asynchronous import Asynchronous
from trainer.updates.base import Advance, Watch
from trainer.updates.placement import Placement
from trainer.updates.served import StepResult


class Overlapping(Asynchronous):
    """Asynchronous steps, each a call of its own. Some are still under way after `advance`."""

    def __init__(
        self, job: Job, generation: Generation, placement: Placement, replica: Replica
    ) -> None:
        super().__init__(job, generation, placement, replica)
        self._flying: collections.deque[CancellableThread[list[StepResult]]] = collections.deque()

    def _can_take(self, steps: int) -> bool:
        return bool(self._flying) or super()._can_take(steps)

    def _take(
        self, session: Session, steps: int, watch: Watch | None
    ) -> tuple[list[StepResult], Advance]:
        started, flying = time.perf_counter(), self._flying
        if watch and steps and not self._refused:
            earlier = [step for _ in range(len(flying)) for step in self._land()]
            taken, fetched = self._call(session, self._single, watch)
            return earlier + taken, self._advance_by(earlier + taken, started, fetched)
        room = 0 if self._refused else self.job.settings.steps_in_flight - len(flying)
        for _ in range(min(room, self.feeder.ready)):
            # Observers may look at any batch that counts as ready.
            self.feeder.consumed(1)
            flying.append(
                CancellableThread("step", lambda _: self._call(session, self._single, None)[0])
            )
        taken = self._land()
        return taken, self._advance_by(taken, started, ())

    def _land(self) -> list[StepResult]:
        """Waits for the oldest step. Any fault closes the session, which ends the wait."""
        step = self._flying.popleft()
        step.done.wait()
        # The loop counts it as it does any step's.
        self.feeder.consumed(-1)
        return step.result()
