"""Finds the schema that a run has once the columns that its user has changed are inferred."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping

from trainer.errors import ConfigError
from trainer.pipeline.plan import Position
from trainer.roles.part_schedule import PartSchedule
from trainer.run.job import Job
from trainer.run.parts import PartRecord
from trainer.schema import Feature, Schema
from trainer.sources.bound import describe
from trainer.sources.files import some
from trainer.sources.from_files import FileSource, arranged
from trainer.sources.growing import Decoded, Part

_log = logging.getLogger(__name__)


def changing_job(schedule: PartSchedule) -> Job:
    """The job that a change begins from. It lacks the columns that must be inferred again."""
    return schedule.job.without(schedule.void_columns())


def with_due_columns(schedule: PartSchedule, position: Position) -> Job | None:
    """The job once its columns have changed. None if none is to change at this position.

    Columns change between two parts, or at once in a part that has no successor. They all change
    at once if the model cannot be built without them.
    """
    job, current = changing_job(schedule), schedule.parts[position.part]
    if not job.changed_columns:
        return None
    is_unfinished = bool(schedule.plan(position).tickets)
    if is_unfinished and not (schedule.is_passed(position.part) or schedule.is_alone):
        return _changed(job, dict.fromkeys(job.changed_columns, current.part))
    due = schedule.due_columns(position)
    if is_unfinished and not position.frontier and due - {*current.changed_after}:
        return _buildable(schedule, position, due - {*current.changed_after}, current.part)
    if (due and not is_unfinished) or not can_build(job):
        return _from_next_part(schedule, lambda part: _buildable(schedule, position, due, part))
    return None


def with_source_features(schedule: PartSchedule, position: Position) -> Job | None:
    """The job with the features that a source now gives, if it has no settings to name them."""
    job = schedule.job
    if job.schema.table or isinstance(job.settings.train_data, FileSource):
        return None

    def changed(part: Part) -> Job:
        given = describe(arranged(job.data.rows_of(part))).features
        known = job.schema.features
        features = {name: _widest(known.get(name), given[name]) for name in given}
        ordered = {name: features[name] for name in (*known, *features) if name in features}
        return job.with_schema(dataclasses.replace(job.schema, features=ordered))

    if schedule.plan(position).tickets or not schedule.has_successor(position.part):
        found: Job | None = changed(schedule.parts[position.part].part)
    else:
        found = _from_next_part(schedule, changed)
    return found if found and found.schema != job.schema else None


def feature_differences(old: Schema, new: Schema) -> dict[str, str]:
    """By name, a sentence for each feature that differs."""
    before, now = old.features, new.features
    return {
        name: f"The feature {name!r} was {before.get(name, 'absent')}, and is now "
        f"{now.get(name, 'absent')}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    }


def can_build(job: Job) -> bool:
    """Whether the model makes do with the job's columns. One that lacks any may raise anything."""
    try:
        return bool(job.layout)
    except Exception:
        return False


def _from_next_part(schedule: PartSchedule, change: Callable[[Part], Job]) -> Job | None:
    jobs: list[Job] = []

    def decode(part: Part) -> tuple[PartRecord, Decoded]:
        jobs.append(change(part))
        return jobs[-1].data.decode(len(schedule.parts), part)

    return jobs[-1] if schedule.peek(decode) else None


def _buildable(schedule: PartSchedule, position: Position, due: Collection[str], part: Part) -> Job:
    """Changes the `due` columns. If the model needs them, it changes those of later parts too."""
    job = changing_job(schedule)
    inferred_from = dict.fromkeys(due, part)
    changed = _changed(job, inferred_from)
    early = [name for name in job.changed_columns if name not in due]
    if not early or can_build(changed):
        return changed
    _log.warning(
        "The model needs the change to %s, so the replay makes it now, and not where the run first "
        "did. Its weights will differ from those of a run that had changed there.",
        some([repr(name) for name in early]),
    )
    later = [schedule.parts[position.part], *schedule.taken.queue]
    for before, after in zip(later, [*later[1:], None], strict=True):
        names = [name for name in before.changed_after if name in early]
        inferred_from |= dict.fromkeys(names, (after or before).part)
    return _changed(job, inferred_from)


def _changed(job: Job, inferred_from: Mapping[str, Part]) -> Job:
    """Changes each named column, with what its part shows of it."""
    schema, parts = job.schema, list(inferred_from.values())
    for index, part in enumerate(parts):
        if part not in parts[:index]:
            rows = job.data.rows_of(part)
            assert isinstance(rows, FileSource)
            names = [name for name in job.changed_columns if inferred_from.get(name) == part]
            schema = rows.with_changed(schema, names)
    changed = job.with_schema(schema)
    # A job that still asked for one of these would change for ever.
    for name in changed.changed_columns.keys() & inferred_from.keys():
        raise ConfigError(f"{changed.changed_columns[name]}, which cannot change. Restore that.")
    return changed


def _widest(known: Feature | None, given: Feature) -> Feature:
    """A feature keeps the ids that it had, even if one part has fewer."""
    if known and known.cardinality and given.cardinality:
        return dataclasses.replace(given, cardinality=max(known.cardinality, given.cardinality))
    return given
