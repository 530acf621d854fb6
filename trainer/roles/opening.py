"""Where a generation begins: from the weights that the ps tasks still hold, or a checkpoint's."""

import dataclasses
from collections.abc import Callable, Mapping

from trainer import storage
from trainer.base.graphs import Session
from trainer.base.threads import Interrupted
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain, Damaged
from trainer.checkpoints.schedule import Backlog
from trainer.coordination.generation import Generation
from trainer.coordination.heartbeat import read_beats
from trainer.loop.progress_tracker import ProgressTracker
from trainer.pipeline.plan import Position
from trainer.roles.part_schedule import PartSchedule
from trainer.run.directory import RunDir, StateFile
from trainer.updates.placement import Placement

_ANCESTORS_KEPT = 32


class Opening:
    """The way into one generation: `announce` it, `get_weights`, and `resume` the progress.

    Its `generation` begins at the `saved` step, until the ps tasks turn out to hold a later one.
    """

    def __init__(
        self,
        *,
        schedule: PartSchedule,
        run_dir: RunDir,
        catalog: Catalog,
        saved: Chain,
        generation_id: int,
        members: Mapping[str, str],
    ) -> None:
        self._schedule = schedule
        self._run_dir = run_dir
        self._catalog = catalog
        self.saved = saved
        self._previous: Generation | None = None
        job = schedule.job
        plan = schedule.next_plan(saved.position) or schedule.plan(saved.position)
        part = schedule.parts[plan.origin.part]
        if part.number > saved.position.part and schedule.awaits_gate(plan.origin):
            # No worker may be given the part yet. It lends only its shapes to the graph.
            plan = schedule.plan(saved.position)
        self.source = job.data.open(part).source
        self.generation = Generation(
            id=generation_id,
            plan=plan,
            part=part,
            is_weighted=self.source.is_weighted,
            members=members,
            checkpoint_step=saved.step,
            fingerprint=job.fingerprint,
            layout=job.layout.name,
            computation=job.computation,
            slots_began=job.assignment.slots_began(saved),
        )

    def announce(self) -> None:
        """Lets the other workers begin to build their graphs."""
        with storage.writing(self._run_dir.path):
            self.generation.publish(self._run_dir, StateFile.OPENING)

    def get_weights(
        self, placement: Placement, session: Session, check: Callable[[], None], *, exact: bool
    ) -> None:
        """Takes over the weights on the ps tasks if they are this run's, and otherwise restores.

        `check` raises once this task may overwrite nothing.
        """
        check()
        placement.claim()
        check()
        self._previous = previous = Generation.read(self._run_dir)
        if previous and self._may_follow(previous):
            position = placement.take_over(previous, exact=exact)
            if position:
                self._follow(previous, position)
                return
        check()
        self._restore(placement, session)

    def resume(self, tracker: ProgressTracker) -> Backlog:
        """Sets the progress to the generation's first step. Returns what is unsaved, or lost."""
        plan, previous, saved = self.generation.plan, self._previous, self.saved
        # In `async` the workers may have trained on while there was no master to count.
        beats = read_beats(self._run_dir) if previous else []
        reached = [beat.step or 0 for beat in beats if previous and beat.trained == previous.id]
        step, examples = plan.origin.step, plan.origin.examples
        lost_secs = tracker.resume(step, plan.last_step, examples, max(reached, default=0))
        unsaved_secs = self._catalog.age(saved) if step > saved.step else 0.0
        return Backlog(
            step=step, deltas=len(saved.deltas), unsaved_secs=unsaved_secs, lost_secs=lost_secs
        )

    def _may_follow(self, previous: Generation) -> bool:
        """Whether a generation trained this model, on a part that this run has."""
        own = self.generation
        if (previous.fingerprint, previous.slots_began) != (own.fingerprint, own.slots_began):
            return False
        return any(part.identity == previous.part.identity for part in self._schedule.parts)

    def _follow(self, previous: Generation, position: Position) -> None:
        ancestors = [previous.id, *previous.ancestors][:_ANCESTORS_KEPT]
        self.generation = dataclasses.replace(self.generation, ancestors=ancestors)
        if position.step != self.saved.step:
            # Otherwise the plan stays, since a part that is saved whole may have been deleted.
            plan, part = self._schedule.plan(position), self._schedule.parts[position.part]
            self.generation = dataclasses.replace(self.generation, plan=plan, part=part)

    def _restore(self, placement: Placement, session: Session) -> None:
        """Restores the chain. If this master wrote it, this is its first check for damage."""
        try:
            placement.restore(session, self.saved)
        except Damaged as error:
            if self._catalog.distrust():
                raise Interrupted(f"{self.saved.tip.prefix} was not restored.") from error
            raise
