"""The master's way through the parts of the data: what to train next, and for how long."""

import contextlib
import dataclasses
import logging
import math
import sys
import threading
from collections.abc import Callable, Sequence

from trainer import storage
from trainer.diagnostics.data import new_value_warnings
from trainer.errors import DataError
from trainer.pipeline.plan import Plan, Position
from trainer.roles.part_discovery import PartDiscovery
from trainer.roles.part_resumption import parts_to_resume
from trainer.run.directory import RunDir
from trainer.run.job import Job
from trainer.run.parts import PartRecord, Standing
from trainer.run.plateau import Plateau
from trainer.sources.file_parts import FileParts
from trainer.sources.files import some
from trainer.sources.growing import Decoded, Part, SinglePart

_log = logging.getLogger(__name__)


class PartSchedule:
    """The parts that a run has taken, and those that wait. A part is taken when its turn comes.

    `written` are the records that the run's directory has already.
    """

    def __init__(
        self,
        job: Job,
        run_dir: RunDir,
        discovery: PartDiscovery,
        written: Sequence[PartRecord] = (),
    ) -> None:
        self.job = job
        self.taken = discovery.parts
        self.parts = self.taken.line
        self.current: Plan | None = None  # the plan that is being trained, or was last
        self._run_dir = run_dir
        self._discovery = discovery
        self._written = list(written)
        self._is_split = job.data.is_split(self.parts)
        self._note_set_aside()
        if self.is_alone and not job.settings.favours_lone_part:
            self.amend(0, is_alone=False)
        # A thread that was given up on may still be opening a part.
        self._lock = threading.Lock()
        # Copies and empty parts are no news. An unusable part is, and is refused in its turn.
        with contextlib.suppress(DataError):
            self._discovery.first(self._decode)

    @classmethod
    def resume(cls, job: Job, run_dir: RunDir, position: Position) -> "PartSchedule":
        """Reads a run's parts, and looks for new ones."""
        written = run_dir.stored_parts(position.part + 1)
        parts = parts_to_resume(job, run_dir, written, position)
        discovery = PartDiscovery(job.data.source, job.settings.follow_secs, parts)
        return cls(job, run_dir, discovery, written)

    @property
    def total(self) -> int:
        """How many parts the run has in line, or knows to be waiting."""
        if self.is_alone:
            return 1
        return len(self.parts) + self.taken.queued + len(self._discovery.waiting)

    @property
    def is_alone(self) -> bool:
        """Whether a replay has yet to finish its first part, and knows of no other till then."""
        return self.parts[0].is_alone

    @property
    def unfinished(self) -> str:
        """Names any new data that may still be being written."""
        return some(self._discovery.source.unfinished(), 5)

    @property
    def has_evaluation_rows(self) -> bool:
        if self._is_split:
            return any(part.holds_out for part in self.parts)
        return self.job.settings.eval_data is not None

    @property
    def plateau(self) -> Plateau | None:
        """What ends the job, if it stops by itself."""
        is_usable = self.has_evaluation_rows and not self.has_many_parts
        return self.job.settings.plateau if is_usable else None

    @property
    def has_many_parts(self) -> bool:
        """Whether the run has several parts, or waits for more."""
        return self.is_passed(0)

    @property
    def scores_parts(self) -> bool:
        """Whether a part is scored just before it is trained, in place of holding rows out."""
        lacks_rows = self.has_many_parts or not self.has_evaluation_rows
        return self.job.settings.scores_every_part or (lacks_rows and self._is_split)

    @property
    def listing(self) -> str | None:
        """A digest of the data that the job found. None if some of it is left for later."""
        is_left = self.taken.queued or self._discovery.waiting or self.unfinished
        return None if is_left else self._discovery.listing

    def behind(self, step: int) -> tuple[int, int]:
        """The rows and the later parts that are known to be untrained at a step."""
        plan, rows = self.current, self._discovery.source.rows_waiting()
        if not plan:
            return rows, 0
        frontier = plan.position_at(min(max(step, plan.origin.step), plan.last_step)).frontier
        return rows + max(plan.rows - frontier, 0), max(self.total - plan.origin.part - 1, 0)

    def has_successor(self, part: int) -> bool:
        return part + 1 < self.total

    def is_passed(self, part: int) -> bool:
        """Whether any other part has come after this one, or may."""
        is_followed = self.has_successor(part) or part < self._last_rejected
        return is_followed or bool(self.job.settings.follow_secs)

    def is_there(self, part: int) -> bool:
        """Whether a part can be opened. One that is trained may have been deleted."""
        with contextlib.suppress(DataError):
            return bool(self.job.data.open(self.parts[part]))
        return False

    def is_last(self, plan: Plan) -> bool:
        """Whether the job ends with this plan, as far as is known."""
        settings, end = self.job.settings, plan.position_at(plan.last_step)
        goes_on = settings.follow_secs or self.has_successor(end.part) or self.plan(end).tickets
        return not goes_on or settings.ending.is_out_of_steps(plan.last_step)

    def is_scored_first(self, part: PartRecord) -> bool:
        return self.job.settings.scores_every_part or (self.scores_parts and not part.holds_out)

    def is_judged(self, position: Position) -> bool:
        """Whether a part begins here that is scored first, whole or by a sample."""
        part = self.parts[position.part]
        # Sampling a stream would mean reading it twice.
        may_sample = part.number and not part.stream_digest
        return not position.frontier and bool(may_sample or self.is_scored_first(part))

    def awaits_gate(self, position: Position) -> bool:
        """Whether a part begins here that the gate must first let in."""
        settings, part = self.job.settings, self.parts[position.part]
        is_exempt = part.has_passed or part.is_accepted or part.is_named_in(settings.accept_parts)
        return bool(settings.part_gate and part.number and not (position.frontier or is_exempt))

    def due_columns(self, position: Position) -> set[str]:
        """The columns that are to change as soon as the position's part is trained.

        A replay changes a column where the run first did.
        """
        if self.is_alone:
            return set()
        later = [*self.parts[position.part + 1 :], *self.taken.queue]
        deferred = {name for part in later for name in part.changed_after}
        return self.job.changed_columns.keys() - deferred | self.void_columns()

    def void_columns(self) -> set[str]:
        """The run's columns that were inferred from a part which was then set aside untrained."""
        defined = {name for place in self._definers for name in self.taken.records[place].defined}
        if not defined:
            return set()
        return (defined & {*self.job.schema.raw_features()}) - self.job.changed_columns.keys()

    def left(self, position: Position) -> list[str]:
        """Names the data that has rows which were never trained."""
        if isinstance(self._discovery.source, SinglePart):
            return []
        part, *later = self.parts[position.part :]
        untrained = min([position.frontier, *(start for start, _ in position.gaps)])
        begun = [part] if untrained < part.rows and not part.is_abandoned else []
        names = [each.name for each in (*begun, *later, *self.taken.queue)]
        waiting = list(self._discovery.waiting)
        if not (waiting or isinstance(self._discovery.source, FileParts)):
            # A user's source may list only so much at a time.
            with contextlib.suppress(DataError):
                waiting = self._discovery.list_new()
        names += [each.name for each in waiting]
        return names + self._discovery.source.unfinished()

    def describe(self, number: int) -> str:
        return f"part {number + 1:,} of {self.total:,}" if self.total > 1 else ""

    def plan(self, position: Position, first_ticket: int = 0) -> Plan:
        """Plans the rest of the position's part. The last may repeat, unless the job follows."""
        settings, part = self.job.settings, self.parts[position.part]
        epochs = settings.goal.epochs
        is_passed = self.is_passed(part.number)
        if is_passed or (part.number and epochs) or (settings.plateau and not self.plateau):
            epochs = 1 if is_passed and part.was_stopped else settings.part_epochs
        if settings.stops_early and self.has_many_parts:
            # An epoch at a time, so that the part can end after any.
            begun = position.gaps[0][0] if position.gaps else position.frontier
            epochs = min(epochs or sys.maxsize, begun // part.rows + 1)
        goal = dataclasses.replace(settings.goal, epochs=0 if part.is_abandoned else epochs)
        return Plan(position, part.rows, settings.batch_size, goal, first_ticket)

    def next_plan(self, position: Position, first_ticket: int = 0) -> Plan | None:
        """Finds the first plan that has a batch, and opens its part.

        It gives None if there is none yet, or if columns must change first.
        """
        with self._lock:
            while not self.plan(position).tickets:
                if self.job.settings.ending.is_out_of_steps(position.step):
                    return None
                if (self.job.changed_columns or self._definers) and self.due_columns(position):
                    return None
                is_newest = position.part + 1 == len(self.parts)
                if self.is_alone or (is_newest and not self._take_part()):
                    break
                position = position.in_next_part()
            # What seemed to follow may have had no rows, so that the last part repeats after all.
            plan = self.plan(position, first_ticket)
            if not plan.tickets:
                return None
            self.job.data.open(self.parts[position.part])
            return plan

    def begin(self, plan: Plan) -> None:
        """Notes that training turns to a plan."""
        self.current = plan
        if not plan.origin.frontier:
            self.amend(plan.origin.part, first_step=plan.origin.step)

    def end(self, position: Position) -> None:
        """Records that a job has finished here."""
        self.amend(position.part, ended_job=True, is_alone=False)
        self.write()

    def wait(
        self, check: Callable[[], None], on_wait: Callable[[str], None], most_secs: float = math.inf
    ) -> None:
        """Waits until it is time to look for new parts, or for `most_secs`, and looks."""
        with self._lock:
            self._discovery.wait(check, on_wait, most_secs)

    def amend(self, number: int, **fields: object) -> None:
        self.taken.put(dataclasses.replace(self.parts[number], **fields))  # type: ignore[arg-type]

    def reject(self, number: int, objection: str) -> None:
        """Takes a part of which nothing is trained out of the line, for a gate."""
        with self._lock:
            self.amend(number, standing=Standing.REJECTED, objection=objection)
            self._note_set_aside()
            self._discovery.reconsider()

    def write(self) -> None:
        """Records the parts. Do this before any of a part is trained."""
        self._discovery.update_contents()
        records = [*self.taken.records]
        with storage.writing(self._run_dir.path):
            self._run_dir.write_parts(records, self._written)
        self._written = records

    def peek(self, decode: Callable[[Part], tuple[PartRecord, Decoded]]) -> bool:
        """Has `decode` open the part that would be taken next. Returns whether there is one."""
        with self._lock, self._discovery.outliving_errors():
            return bool(self._discovery.first(decode))
        return False

    def _note_set_aside(self) -> None:
        rejected = self.taken.having(Standing.REJECTED)
        self.rejected = len(rejected)
        self._last_rejected = max((part.number for part in rejected), default=0)
        set_aside = [*rejected, *self.taken.having(Standing.ROLLED_BACK)]
        self._definers = [part.place or 0 for part in set_aside if part.defined]

    def _decode(self, part: Part) -> tuple[PartRecord, Decoded]:
        return self.job.data.decode(len(self.parts), part)

    def _take_part(self) -> bool:
        record = None
        with self._discovery.outliving_errors():
            record = self._discovery.first(self._decode)
        if not record:
            return False
        what = "New data" if record.place is None else "Queued data"
        record = self._discovery.take(record)
        which = self.describe(record.number)
        _log.info("%s, as %s: %s, with %s rows.", what, which, record.name, f"{record.rows:,}")
        for warning in new_value_warnings(self.job.data.open(record).source, record.name):
            _log.warning("%s", warning)
        return True
