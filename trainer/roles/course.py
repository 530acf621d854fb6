"""The master's way through the parts of the data: what to train next, and for how long."""

import bisect
import contextlib
import dataclasses
import itertools
import logging
import threading
from collections.abc import Callable, Sequence

from trainer.doubts.unseen import new_values
from trainer.errors import DataError
from trainer.pipeline.plan import Plan, Position
from trainer.roles.intake import Intake
from trainer.run.directory import FORMAT, RunDir
from trainer.run.job import Job
from trainer.run.parts import Part
from trainer.sources.arrivals import Arrival, names_of
from trainer.sources.from_files import FileSource, files_of
from trainer.sources.identity import Gone, identify

_log = logging.getLogger(__name__)


class Course:
    """New files become a part only when their turn comes, and may change until some are saved."""

    def __init__(
        self, job: Job, parts: list[Part], intake: Intake | None, written: Sequence[Part] = ()
    ) -> None:
        self.job = job
        self.parts = parts
        self._intake = intake
        self._written = list(written)
        # A thread that was given up on may still be opening a part.
        self._lock = threading.Lock()
        # Copies and empty files are no news. An unusable file is, and is refused in its turn.
        with contextlib.suppress(DataError):
            self._next_arrival()

    @classmethod
    def resume(cls, job: Job, run_dir: RunDir, position: Position) -> "Course":
        source, parts = job.settings.train_data, run_dir.parts(position.part + 1)
        written = [*parts] if run_dir.check_format() == FORMAT else []
        if not isinstance(source, FileSource):
            job.data.open(parts[-1])
            return cls(job, parts, None, written)
        parts = parts if parts[0].files else [_with_files(job, parts[0])]
        for part in parts[position.part + 1 :]:
            try:
                job.data.files(part)
            except Gone:
                # Behind a damaged checkpoint, its rows were trained and would be lost.
                if run_dir.saved_step() > position.step:
                    raise
                _log.warning("%s is changed or gone, and no checkpoint has any of it.", part.name)
                del parts[part.number :]
                break
        known = itertools.chain.from_iterable(part.files or () for part in parts)
        return cls(job, parts, Intake(job.settings, source, known), written)

    @property
    def waiting(self) -> int:
        """How many parts may come of the files that are known to be new."""
        return len(self._intake.arrivals) if self._intake else 0

    @property
    def is_single(self) -> bool:
        return len(self.parts) + self.waiting == 1

    @property
    def unsettled(self) -> str | None:
        return self._intake.arrivals.unsettled if self._intake else None

    @property
    def listing(self) -> str | None:
        """Stands for the files, unless some are left for later."""
        if not self._intake:
            return ""
        return None if self.waiting or self.unsettled else self._intake.arrivals.listing

    def has_successor(self, part: int) -> bool:
        return part + 1 < len(self.parts) + self.waiting

    def is_last(self, plan: Plan) -> bool:
        settings = self.job.settings
        goes_on = settings.follow_secs or self.has_successor(plan.origin.part)
        return not goes_on or settings.ending.is_out_of_steps(plan.last_step)

    def describe(self, number: int) -> str:
        total = len(self.parts) + self.waiting
        return f"part {number + 1:,} of {total:,}" if total > 1 else ""

    def plan(self, position: Position, first: int = 0) -> Plan:
        """What is left of the position's part. The last may repeat, unless the job follows."""
        settings, part = self.job.settings, self.parts[position.part]
        goal, is_passed = settings.goal, self.has_successor(part.number)
        if is_passed or settings.follow_secs or (part.number and goal.epochs):
            epochs = 1 if is_passed and part.was_stopped else settings.part_epochs
            goal = dataclasses.replace(goal, epochs=epochs)
        return Plan(position, part.rows, settings.batch_size, goal, first)

    def next_plan(self, position: Position, first: int = 0) -> Plan | None:
        """The first that has a batch, with its part opened. None if there is none just now."""
        with self._lock:
            while not (plan := self.plan(position, first)).tickets:
                if self.job.settings.ending.is_out_of_steps(position.step):
                    return None
                if position.part + 1 == len(self.parts) and not self._take_part():
                    break
                position = position.in_next_part()
            # What seemed to follow may have had no rows.
            if not (plan := self.plan(position, first)).tickets:
                return None
            self.job.data.open(self.parts[position.part])
            return plan

    def wait(self, check: Callable[[], None], tell: Callable[[str], None]) -> None:
        assert self._intake
        with self._lock:
            self._intake.wait(check, tell)

    def amend(self, part: Part) -> None:
        self.parts[part.number] = part

    def write(self, run_dir: RunDir) -> None:
        """Before any of a part is trained."""
        if moved := self._intake and self._intake.arrivals.moved:
            for part in self.parts:
                files = [moved.get(file.digest, file) for file in part.files or ()]
                self.amend(dataclasses.replace(part, files=files))
            moved.clear()
        run_dir.write_parts(parts := [*self.parts], self._written)
        self._written = parts

    def _next_arrival(self) -> tuple[Arrival, Part] | None:
        def opened(arrival: Arrival) -> Part:
            return self.job.data.new_part(len(self.parts), *arrival)

        return self._intake.first(opened) if self._intake else None

    def _take_part(self) -> bool:
        if not self._intake:
            return False
        found = None
        with self._intake.outliving():
            found = self._next_arrival()
        if not found:
            return False
        arrival, part = found
        self._intake.obstacle = ""
        self._intake.arrivals.dismiss(arrival, taken=True)
        self.parts.append(part)
        _log.info(
            "New files, as %s: %s, with %s rows.",
            self.describe(part.number),
            names_of(arrival.files),
            f"{part.rows:,}",
        )
        for doubt in new_values(self.job.data.open(part).source, part.name):
            _log.warning("%s", doubt)
        return True


def _with_files(job: Job, part: Part) -> Part:
    """Format 1 knows only its count of rows. Any new files must be last, by name and by age."""
    found = files_of(job.settings.train_data) or []

    def first(count: int) -> Part:
        files = found[:count]
        return job.data.new_part(0, names_of(files, 1), files, identify(files), may_shard=False)

    if (learnt := first(len(found))).rows > part.rows:
        times = [file.modified for file in found]
        counts = [n for n in range(1, len(found)) if max(times[:n]) < min(times[n:])]
        place = bisect.bisect_left(counts, part.rows, key=lambda count: first(count).rows)
        if counts[place:] and (older := first(counts[place])).rows == part.rows:
            learnt = older
    part = dataclasses.replace(part, name=learnt.name, files=learnt.files)
    job.data.open(part)
    return part
