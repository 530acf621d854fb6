"""The master's way through the parts of the data: what to train next, and for how long."""

import bisect
import contextlib
import dataclasses
import logging
import sys
import threading
from collections.abc import Callable, Sequence

from trainer.diagnostics.unseen import new_values
from trainer.errors import DataError
from trainer.pipeline.plan import Plan, Position
from trainer.roles.intake import Intake
from trainer.run.data import PlaceLost
from trainer.run.directory import RunDir
from trainer.run.job import Job
from trainer.run.parts import Part
from trainer.run.plateau import Plateau
from trainer.sources.arrivals import Arrival, Arrivals, names_of
from trainer.sources.from_files import files_of
from trainer.sources.identity import Gone, KnownFile, identify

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
        self._is_split = job.data.is_split(parts)
        # A thread that was given up on may still be opening a part.
        self._lock = threading.Lock()
        # Copies and empty files are no news. An unusable file is, and is refused in its turn.
        with contextlib.suppress(DataError):
            self._next_arrival()

    @classmethod
    def resume(cls, job: Job, run_dir: RunDir, position: Position) -> "Course":
        settings, parts = job.settings, run_dir.parts(position.part + 1)
        found_format = run_dir.check_format()
        written = [*parts] if found_format > 1 else []
        if not settings.selection:
            job.data.open(parts[-1])
            return cls(job, parts, None, written)
        parts = [_with_files(job, parts[0])] if parts[0].files is None else parts
        if found_format == 2:
            parts = _without_misread(job, parts, position)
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
        return cls(job, parts, Intake(settings.selection, settings.follow_secs, parts), written)

    @property
    def waiting(self) -> int:
        """How many parts may come of the files that are known to be new."""
        return len(self._intake.arrivals) if self._intake else 0

    @property
    def is_single(self) -> bool:
        return len(self.parts) + self.waiting == 1

    @property
    def unsettled(self) -> str:
        """Names the new files that may still be being written."""
        return names_of(self._intake.arrivals.unsettled) if self._intake else ""

    @property
    def has_evaluation_rows(self) -> bool:
        if self._is_split:
            return any(part.holds_out for part in self.parts)
        return self.job.settings.eval_data is not None

    @property
    def plateau(self) -> Plateau | None:
        """What ends the job, if it stops by itself."""
        return self.job.settings.plateau if self.is_single and self.has_evaluation_rows else None

    @property
    def has_many_parts(self) -> bool:
        """Whether it has several, or waits for more."""
        return bool(self.job.settings.follow_secs) or not self.is_single

    @property
    def scores_parts(self) -> bool:
        """Whether a part is scored just before it is trained, in place of holding rows out."""
        lacks_rows = self.has_many_parts or not self.has_evaluation_rows
        return self.job.settings.evaluate_parts or (lacks_rows and self._is_split)

    @property
    def listing(self) -> str | None:
        """Stands for the files, unless some are left for later."""
        if not self._intake:
            return ""
        return None if self.waiting or self.unsettled else self._intake.arrivals.listing

    def has_successor(self, part: int) -> bool:
        return part + 1 < len(self.parts) + self.waiting

    def is_last(self, plan: Plan) -> bool:
        settings, end = self.job.settings, plan.position_at(plan.last_step)
        goes_on = settings.follow_secs or self.has_successor(end.part) or self.plan(end).tickets
        return not goes_on or settings.ending.is_out_of_steps(plan.last_step)

    def is_scored_first(self, part: Part) -> bool:
        return self.job.settings.evaluate_parts or (self.scores_parts and not part.holds_out)

    def left(self, position: Position) -> list[str]:
        """The names of the parts that have rows which were never trained, and of new files."""
        part, *later = self.parts[position.part :]
        untrained = min([position.frontier, *(start for start, _ in position.gaps)])
        parts = [part, *later] if part.files and untrained < part.rows else later
        new = self._intake.arrivals.names() if self._intake else []
        return [*(part.name for part in parts), *new]

    def describe(self, number: int) -> str:
        total = len(self.parts) + self.waiting
        return f"part {number + 1:,} of {total:,}" if total > 1 else ""

    def plan(self, position: Position, first: int = 0) -> Plan:
        """What is left of the position's part. The last may repeat, unless the job follows."""
        settings, part = self.job.settings, self.parts[position.part]
        epochs = settings.goal.epochs
        is_passed = self.has_successor(part.number) or settings.follow_secs
        if is_passed or (part.number and epochs) or (settings.plateau and not self.plateau):
            epochs = 1 if is_passed and part.was_stopped else settings.part_epochs
        if settings.stops_early and self.has_many_parts:
            # An epoch at a time, so that the part can end after any.
            begun = position.gaps[0][0] if position.gaps else position.frontier
            epochs = min(epochs or sys.maxsize, begun // part.rows + 1)
        goal = dataclasses.replace(settings.goal, epochs=0 if part.is_abandoned else epochs)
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

    def settle_for_one_pass(self, number: int) -> None:
        self.amend(dataclasses.replace(self.parts[number], was_stopped=True))

    def write(self, run_dir: RunDir) -> None:
        """Records the parts. Do this before any of a part is trained."""
        if self._intake:
            self._record_skipped(self._intake.arrivals)
        run_dir.write_parts(parts := [*self.parts], self._written)
        self._written = parts

    def _record_skipped(self, arrivals: Arrivals) -> None:
        def as_found(file: KnownFile) -> KnownFile:
            found = arrivals.moved.get(file.digest, file)
            return dataclasses.replace(found, row_digest=file.row_digest)

        for part in self.parts if arrivals.moved else ():
            files, copies = [*map(as_found, part.files or ())], (*map(as_found, part.copies),)
            self.amend(dataclasses.replace(part, files=files, copies=copies))
        if arrivals.copies:
            last = self.parts[-1]
            self.amend(dataclasses.replace(last, copies=(*last.copies, *arrivals.copies)))
        arrivals.moved, arrivals.copies = {}, []

    def _next_arrival(self) -> tuple[Arrival, Part] | None:
        intake, data = self._intake, self.job.data

        def opened(arrival: Arrival) -> Part:
            return data.new_part(len(self.parts), *arrival)

        while intake and (found := intake.first(opened)):
            arrival, part = found
            # Now that the files are decoded, their rows can be told from the taken ones.
            arrival = arrival._replace(known=list(part.files or ()))
            if not intake.arrivals.skip_copies(arrival, data.evaluated_rows):
                intake.check(arrival, data.open(part).source.findings)
                return arrival, part
        return None

    def _take_part(self) -> bool:
        if not self._intake:
            return False
        found = None
        with self._intake.outliving():
            found = self._next_arrival()
        if not found:
            return False
        arrival, part = found
        self._intake.take(arrival, part)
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


def _without_misread(job: Job, parts: list[Part], position: Position) -> list[Part]:
    """Format 2 may have counted a file's rows wrongly. Such a file is then taken anew."""
    kept = parts[: position.part + 1]
    for part in parts[position.part :]:
        try:
            job.data.open(part)
        except PlaceLost:
            _log.warning(
                "An earlier release read other rows from %s than it holds, so all of it is trained "
                "again as a new part.",
                part.name,
            )
            if part.number > position.part:
                return parts[: part.number]
            kept[-1] = dataclasses.replace(part, files=[], holds_out=False, is_abandoned=True)
            return kept
        except DataError:
            pass  # It is refused in its turn, if it is still needed.
    return parts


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
