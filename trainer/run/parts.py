"""What a run records about each part of its training data. The list of them only grows."""

import dataclasses
import enum
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainer.errors import DataError
from trainer.result import PartResult, metrics_from_json, metrics_to_json
from trainer.sources.growing import Json, Part
from trainer.sources.taken import PartFiles


class PlaceLost(DataError):
    """A part's rows are not those that the run counted, so no position in them holds."""


class Standing(enum.StrEnum):
    """What has become of a part that a run has taken."""

    IN_LINE = "in line"  # it is trained, or its turn has come
    QUEUED = "queued"  # it waits for another turn, as after a rollback
    REJECTED = "rejected"  # by a gate
    ROLLED_BACK = "rolled back"
    FORGOTTEN = "forgotten"  # its files went before any of it was trained


@dataclasses.dataclass(frozen=True, kw_only=True)
class PartRecord:
    """A part that the run has taken. A position in it means nothing without these facts.

    The parts in line are numbered from 0, as if the run had never seen any other. The `number` of
    any other part says where it stood.
    """

    number: int
    name: str
    contents: Json = None
    # Of the contents as they first were. It tells this part from another that had its number.
    digest: str = ""
    standing: Standing = Standing.IN_LINE
    # Its index in the run's PartList, once it has one.
    place: int | None = dataclasses.field(default=None, compare=False)
    rows: int = 0
    locality: Mapping[str, Any] | None = None
    # Where it is read in shards, in place of a locality: its Index and its Lanes.
    index: Mapping[str, Any] | None = None
    lanes: Sequence[int] | None = None
    # For a DatasetSource: a hash of its first rows, by which a later process knows its stream.
    stream_digest: str | None = None
    # Whether a source that is split keeps some of its rows for evaluation.
    holds_out: bool = True
    first_step: int | None = None  # the step after which its training began
    # Training stopped improving in it, or a hook ended a job in it, so that one pass will do.
    was_stopped: bool = False
    # Its rows are not those that were counted, so no more of it is trained.
    is_abandoned: bool = False
    # From just before it was trained, at `scored_step`. They may be of only a sample.
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    sample_metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    scored_step: int | None = None
    has_passed: bool = False  # a gate
    is_accepted: bool = False  # by the user, after a gate had rejected it
    objection: str = ""  # why it was rejected, or how it looked wrong
    # It is queued because another part was rolled back, so its files must not be lost.
    is_needed: bool = False
    ended_job: bool = False  # a job finished in it
    # The first part of a replay, until it is trained as if no other had come. That is how it came.
    is_alone: bool = False
    # The columns that the run changed between this part and the next.
    changed_after: Sequence[str] = ()
    # The columns that were last inferred from it. They must be again, if it is set aside.
    defined: Sequence[str] = ()

    @property
    def part(self) -> Part:
        is_set_aside = self.standing in (Standing.REJECTED, Standing.ROLLED_BACK)
        return Part(self.name, self.contents, is_set_aside)

    @property
    def identity(self) -> tuple[int | str, ...]:
        """The same for two records just if they have the same rows in the same order."""
        return (self.number, self.digest, *(self.lanes or ()))

    def is_named_in(self, globs: Sequence[str]) -> bool:
        """Whether these have its name, or match all its files."""
        files = PartFiles.of(self.part).files if globs else ()
        return self.name in globs or (bool(files) and all(f.is_matched(globs) for f in files))

    def requeued(self) -> "PartRecord":
        """The same part, without what its last turn made of it."""
        return self.passed_to(
            PartRecord(
                number=self.number,
                name=self.name,
                contents=self.contents,
                standing=Standing.QUEUED,
                rows=self.rows,
            )
        )

    def passed_to(self, turn: "PartRecord") -> "PartRecord":
        """A record of another turn of this part, with what the run remembers between turns."""
        return dataclasses.replace(turn, **{name: getattr(self, name) for name in _REMEMBERED})

    def to_json(self) -> dict[str, object]:
        scores = {name: metrics_to_json(getattr(self, name)) for name in _SCORES}
        return vars(self) | scores

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "PartRecord":
        read = {name: metrics_from_json(value.get(name, {})) for name in _SCORES}
        standing = Standing(value.get("standing", Standing.IN_LINE))
        names = {name: tuple(value.get(name, ())) for name in ("changed_after", "defined")}
        return cls(**{**value, **read, **names, "standing": standing})


_SCORES = ("metrics", "sample_metrics")
_REMEMBERED = ("place", "is_accepted", "ended_job", "is_alone", "changed_after", "defined")


class PartList:
    """Every part that a run has taken, in `records`, in the order in which it first took them.

    `line` has those in line, by their numbers. A part that leaves the line puts all later ones back
    in the queue. Reading infers that from the gap, so one record's change is never half made.
    """

    def __init__(self, stored: Sequence[PartRecord] = ()) -> None:
        self.records = [dataclasses.replace(each, place=n) for n, each in enumerate(stored)]
        self.line: list[PartRecord] = []
        self._queued: set[int] = set()
        for record in in_order(self.records):
            if record.standing is Standing.IN_LINE and record.number != len(self.line):
                record = record.requeued()
            self._enter(record)

    @property
    def queue(self) -> list[PartRecord]:
        """The parts that wait for another turn, in the order in which they will get it."""
        return in_order([self.records[place] for place in self._queued])

    @property
    def queued(self) -> int:
        return len(self._queued)

    def having(self, *standings: Standing) -> list[PartRecord]:
        return in_order([record for record in self.records if record.standing in standings])

    def put(self, record: PartRecord) -> PartRecord:
        """Adds a part, or replaces the record in its place. Returns it with that place."""
        if record.place is None:
            record = dataclasses.replace(record, place=len(self.records))
            self.records.append(record)
        elif record.standing is not Standing.IN_LINE:
            earlier = self.records[record.place]
            if earlier.standing is Standing.IN_LINE:
                self.cut(earlier.number)
        self._enter(record)
        return record

    def cut(self, number: int) -> None:
        """Puts the parts in line, from this number on, back in the queue."""
        for record in self.line[number:]:
            self._enter(record.requeued())
        del self.line[number:]

    def define(self, columns: Collection[str], source: PartRecord | None) -> None:
        """Notes that these columns have changed, and from which part, if it is yet to be judged."""
        for record in self.records:
            kept = [name for name in record.defined if name not in columns]
            defined = (*kept, *columns) if source and record.place == source.place else (*kept,)
            if defined != record.defined:
                self.put(dataclasses.replace(record, defined=defined))

    def results(self, last: int) -> list[PartResult]:
        """What result.json says of the parts up to this number, and of all that were rejected."""
        return [
            PartResult(name=p.name, rows=p.rows, metrics=p.metrics, rejected=p.part.is_set_aside)
            for p in in_order([*self.line[: last + 1], *self.having(Standing.REJECTED)])
        ]

    def _enter(self, record: PartRecord) -> None:
        assert record.place is not None
        self.records[record.place] = record
        self._queued.discard(record.place)
        if record.standing is Standing.QUEUED:
            self._queued.add(record.place)
        elif record.standing is Standing.IN_LINE:
            self.line[record.number : record.number + 1] = [record]


def in_order(records: Sequence[PartRecord]) -> list[PartRecord]:
    """Sorts parts by their turns. One that is set aside precedes the one that got its number."""
    return sorted(records, key=lambda r: (r.number, not r.part.is_set_aside, r.place or 0))
