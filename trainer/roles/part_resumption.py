"""Brings a run's list of parts in line with its files and its settings, when a job begins."""

import dataclasses
import logging
from collections.abc import Sequence

from trainer import storage
from trainer.errors import DataError
from trainer.pipeline.plan import Position
from trainer.run import migrations
from trainer.run.directory import RunDir
from trainer.run.job import Job
from trainer.run.leaving_out import with_only
from trainer.run.parts import PartList, PartRecord, Standing
from trainer.sources.file_parts import FileParts
from trainer.sources.files import some
from trainer.sources.growing import GrowingSource, SinglePart
from trainer.sources.identity import Gone
from trainer.sources.taken import PartFiles

_log = logging.getLogger(__name__)
_GONE = "%s is changed or gone, and no checkpoint has any of it."


def parts_to_resume(
    job: Job, run_dir: RunDir, stored: Sequence[PartRecord], position: Position
) -> PartList:
    """The parts of a run that goes on from a position. Later ones may have changed since."""
    parts = PartList(migrations.parts_to_resume(run_dir, job.data, [*stored], position))
    if isinstance(job.data.source, SinglePart) and not job.settings.accept_changes:
        job.data.open(parts.line[-1])
    current = parts.line[position.part]
    if job.data.source.is_given_up(current.part) and not current.is_abandoned:
        _log.warning("Going on without whatever is untrained of %s.", current.name)
        parts.put(dataclasses.replace(current, is_abandoned=True))
    for record in parts.line[position.part + 1 :]:
        try:
            job.data.rows_of(record.part)
        except Gone:
            # Behind a damaged checkpoint, its rows were trained and would be lost.
            if run_dir.saved_step() > position.step:
                raise
            _log.warning(_GONE, record.name)
            # The source lists them anew, in their order.
            for later in reversed(parts.line[record.number :]):
                parts.put(dataclasses.replace(later, standing=Standing.FORGOTTEN))
            break
    if job.changed_columns:
        parts.cut(position.part + 1)
    prepare_queue(parts, job.data.source, job.settings.accept_parts)
    return parts


def prepare_queue(parts: PartList, source: GrowingSource, accepted: Sequence[str]) -> None:
    """Queues the rejected parts that are now `accepted`, and drops queued files that have gone."""
    for part in parts.having(Standing.REJECTED):
        if part.is_named_in(accepted):
            # It comes after all that the run has in line.
            number = max(part.number, len(parts.line))
            parts.put(dataclasses.replace(part.requeued(), number=number, is_accepted=True))
    if not isinstance(source, FileParts):
        return
    for part in parts.queue:
        missing = source.missing(part.part)
        lost = [file.path for file in missing if part.is_needed and not storage.exists(file.path)]
        if lost:
            raise DataError(
                f"The replay after a rollback needs {some(lost)}. Put that back, or leave it out "
                "with `python -m trainer rollback --without=FILE`."
            )
        left = [file for file in PartFiles.of(part.part).files if file not in missing]
        if missing:
            _log.warning(_GONE, some([file.path for file in missing]))
        if not left:
            parts.put(dataclasses.replace(part, standing=Standing.FORGOTTEN))
        elif missing:
            parts.put(with_only(part, left))
