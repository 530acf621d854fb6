"""A topic as data that grows. A part is a range of offsets in each partition.

The run records a part before it trains on it, and each checkpoint has its place in a part. So the
offsets are saved with the weights, and the brokers are told nothing.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

from trainer.errors import DataError
from trainer.kafka.sieve import Sieve
from trainer.kafka.spool import Messages, Place, Spool
from trainer.kafka.topic import OUTAGE_SECS, Offsets, Topic
from trainer.sources.findings import Findings
from trainer.sources.from_files import FileSource
from trainer.sources.growing import Decoded, GrowingSource, Json, Part, digest_of
from trainer.sources.identity import Gone
from trainer.sources.vetting import ABSURD, Seen

_log = logging.getLogger(__name__)
_PART_MESSAGES = 200_000
_LOOK_SECS = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stretch:
    """A part's contents. `offsets` has a start and a stop for every partition, in their order.

    Once it is admitted, it has so many `rows`: its JSON objects, but for those at the places
    `skipped`. `excess` counts how far the malformed messages up to its end exceed their share.
    """

    topic: str
    offsets: Sequence[Sequence[int]]
    rows: int = 0
    skipped: Sequence[Sequence[int]] = ()
    malformed: int = 0
    excess: float = 0.0
    seen: Json = None

    @classmethod
    def of(cls, part: Part) -> Self | None:
        is_own = isinstance(part.contents, Mapping) and "topic" in part.contents
        return cls(**part.contents) if is_own else None  # type: ignore[arg-type]

    @property
    def ranges(self) -> Offsets:
        return {n: (start, stop) for n, (start, stop) in enumerate(self.offsets) if start < stop}

    @property
    def stops(self) -> list[int]:
        return [stop for _, stop in self.offsets]

    @property
    def key(self) -> str:
        return digest_of([self.offsets, self.skipped])

    def as_part(self, name: str) -> Part:
        return Part(name, dataclasses.asdict(self))


class TopicParts(GrowingSource):
    """Lists a topic's new messages as parts, and opens each as a copy of `source`."""

    may_hold_out = False

    def __init__(
        self,
        source: FileSource,
        topic: Topic,
        *,
        labels: Sequence[str],
        from_latest: bool,
        max_malformed: float,
        accepted: Sequence[str],
        follows: bool,
    ) -> None:
        self._source, self._topic, self._spool = source, topic, Spool()
        self._labels, self._accepted = labels, accepted
        self._from_latest, self._max_malformed = from_latest, max_malformed
        self._patience = _LOOK_SECS if follows else OUTAGE_SECS
        # The last stretch that had no rows, or where the run begins. No part records it.
        self._passed: Stretch | None = None
        self._admitted: tuple[Part, Part] | None = None
        self._end = self._reached = 0  # sums of offsets

    def begin_at(self, earlier: Json) -> Json:
        if not self._from_latest:
            return None
        self._passed = Stretch.of(Part("", earlier))
        if not self._passed or self._passed.topic != self._topic.name:
            ends = [(high, high) for _, (_, high) in sorted(self._topic.offsets().items())]
            self._passed = Stretch(topic=self._topic.name, offsets=ends)
        return self._passed.as_part("").contents

    def new_parts(self, taken: Sequence[Part]) -> list[Part]:
        found = self._topic.offsets(self._patience)
        lows, highs = ([found[number][side] for number in sorted(found)] for side in (0, 1))
        if not (taken or self._passed):
            self._passed = Stretch(topic=self._topic.name, offsets=[(low, low) for low in lows])
        starts = self._last(taken).stops
        if len(starts) > len(highs) or any(
            start > high for start, high in zip(starts, highs, strict=False)
        ):
            raise self._another_topic()
        starts += [0] * (len(highs) - len(starts))
        self._end, self._reached = sum(highs), sum(starts)
        return list(self._cut(starts, lows, highs))

    def open_part(self, part: Part) -> FileSource:
        stretch = Stretch.of(part)
        if not stretch or stretch.topic != self._topic.name:
            raise self._another_topic()
        file = self._spool.get(stretch.key)
        if not file:
            lines = Messages.fetch(self._topic, stretch.ranges, self._labels).lines
            for partition, offset in stretch.skipped:
                lines.pop((partition, offset), None)
            if len(lines) != stretch.rows:
                raise Gone(
                    f"{part.name} had {stretch.rows:,} messages, of which retention or compaction "
                    f"has left {len(lines):,}, so the run's place in them is lost. To go on "
                    f"without the rest, set Trainer.accept_parts = {part.name.split()[:1]}."
                )
            file = self._spool.put(stretch.key, part.name, lines.values())
        return self._source.only([file])

    def is_given_up(self, part: Part) -> bool:
        try:
            if part.name.partition(" ")[0] in self._accepted:
                self.open_part(part)
        except Gone:
            return True
        return False

    def admit(
        self, part: Part, taken: Sequence[Part], decode: Callable[[Part], Decoded]
    ) -> Part | None:
        """Fetches a part, and leaves out the messages that cannot be trained on."""
        if self._admitted and self._admitted[0] == part:
            decode(self._admitted[1])
            return self._admitted[1]
        stretch, last, seen = Stretch.of(part), self._last(taken), Seen.of(taken)
        assert stretch
        messages = Messages.fetch(self._topic, stretch.ranges, self._labels)
        name, lines = part.name + self._lost(stretch, last, messages), messages.lines

        def attempt(places: Sequence[Place]) -> tuple[Stretch, Findings]:
            assert stretch
            skipped = sorted(lines.keys() - set(places))
            own = dataclasses.replace(stretch, rows=len(places), skipped=skipped)
            self._spool.put(own.key, part.name, [lines[place] for place in places])
            findings = decode(own.as_part(name)).findings
            absurd = findings.find_outlier(seen.greatest)
            if absurd and part.name not in self._accepted:
                remedy = f"To train it anyway, set Trainer.accept_parts = {[part.name]}"
                raise DataError(f"{absurd} {ABSURD}. {remedy}.")
            return own, findings

        sieve = Sieve(self._topic.name, messages, self._max_malformed, last.excess)
        outcome = sieve.sift(attempt, has_schema=bool(taken))
        self._reached = sum(stretch.stops)
        if not outcome:
            self._passed = dataclasses.replace(stretch, excess=sieve.excess)
            return None
        own, findings = outcome
        own = dataclasses.replace(
            own,
            malformed=len(sieve.malformed),
            excess=sieve.excess,
            seen=seen.with_part(name, findings),
        )
        self._admitted = part, own.as_part(name)
        return self._admitted[1]

    def rows_waiting(self) -> int:
        return max(self._end - self._reached, 0)

    def _last(self, taken: Sequence[Part]) -> Stretch:
        """The stretch that the next part follows."""
        last = Stretch.of(taken[-1]) if taken else self._passed
        if not last or last.topic != self._topic.name:
            raise self._another_topic()
        return max(last, self._passed or last, key=lambda stretch: sum(stretch.stops))

    def _cut(self, starts: list[int], lows: list[int], highs: list[int]) -> Iterator[Part]:
        """Each part takes the same share of what every partition has, so they keep pace."""
        firsts = [*map(max, starts, lows)]
        count = -(-(sum(highs) - sum(firsts)) // _PART_MESSAGES)
        for index in range(1, count + 1):
            stops = [a + (b - a) * index // count for a, b in zip(firsts, highs, strict=True)]
            offsets = [*zip(map(max, starts, lows), stops, strict=True)]
            stretch = Stretch(topic=self._topic.name, offsets=offsets)
            yield stretch.as_part(f"{self._topic.name}@{sum(starts)}")
            starts = stops

    def _lost(self, stretch: Stretch, last: Stretch, messages: Messages) -> str:
        """Warns of offsets that the brokers removed unread. Returns words for the part's name."""
        wanted = last.stops + [0] * (len(stretch.offsets) - len(last.stops))
        fetched = messages.lines.keys() | messages.malformed.keys()
        if all(
            (n, wanted[n]) in fetched or wanted[n] == stop for n, stop in enumerate(stretch.stops)
        ):
            return ""
        # A gap may also be left by compaction or a transaction. Retention moves the first offset.
        lows, lost = self._topic.offsets(), {}
        for number, stop in enumerate(stretch.stops):
            first = min((offset for n, offset in fetched if n == number), default=stop)
            if gone := range(wanted[number], min(lows[number][0], first)):
                lost[number] = gone
        if not lost:
            return ""
        places = ", ".join(f"{r.start:,} to {r[-1]:,} of partition {n}" for n, r in lost.items())
        _log.warning(
            "Retention has removed messages from %r before they were trained: the offsets %s. Keep "
            "the topic's messages for longer.",
            self._topic.name,
            places,
        )
        return f" (after {sum(map(len, lost.values()))} removed)"

    def _another_topic(self) -> DataError:
        return DataError(
            f"{self._topic.name!r} is not the topic that the run has trained on, or has been made "
            "anew. Restore it, or use another --train_dir, with Trainer.warm_start set to this one."
        )
