"""Leaves out the messages of a part that cannot be trained on, up to a limit."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from trainer.errors import DataError
from trainer.kafka.spool import Messages, Place
from trainer.sources.files import NoRows

T = TypeVar("T")
_log = logging.getLogger(__name__)
# So many are borne beyond their share, since a part may be a single message.
_SPARE = 10
# Messages are first judged beside this many others, which is quick and nearly always enough.
_FEW = 200


class Sieve:
    """Allows a `share` of malformed messages, less the `excess` that earlier parts have left."""

    def __init__(self, topic: str, messages: Messages, share: float, excess: float) -> None:
        self.malformed = dict(messages.malformed)
        self._topic, self._share, self._places = topic, share, list(messages.lines)
        self._allowed = share * (len(self._places) + len(self.malformed)) - excess

    @property
    def excess(self) -> float:
        return max(len(self.malformed) - self._allowed, 0)

    def sift(self, attempt: Callable[[Sequence[Place]], T], *, has_schema: bool) -> T | None:
        """What `attempt` gives for the usable messages. None if they make no rows.

        It raises DataError for messages that it refuses, alone or beside others. Those are found,
        unless the run has no schema yet and no messages are accepted that could give it one.
        """
        self._check_limit()
        for most_beside in (_FEW, len(self._places), None):
            places = [place for place in self._places if place not in self.malformed]
            try:
                outcome = _unless_empty(attempt, places)
                break
            except DataError as error:
                sound = _sound_sample(attempt, places, most_beside) if most_beside else []
                if not most_beside or not (sound or has_schema):
                    raise
                self._find_refused(attempt, sorted({*places} - {*sound}), sound, error)
        if self.malformed:
            _log.warning("%s They are skipped.", self._describe())
        return outcome

    def _find_refused(
        self,
        attempt: Callable[[Sequence[Place]], T],
        places: Sequence[Place],
        sound: Sequence[Place],
        error: DataError,
    ) -> None:
        """Finds the messages that are refused beside some `sound` ones."""
        if len(places) == 1:
            self.malformed[places[0]] = str(error).rstrip(".")
            self._check_limit()
            return
        for half in (places[: len(places) // 2], places[len(places) // 2 :]):
            try:
                _unless_empty(attempt, sorted([*sound, *half]))
            except DataError as refusal:
                self._find_refused(attempt, half, sound, refusal)

    def _check_limit(self) -> None:
        if self.excess > _SPARE:
            raise DataError(
                f"{self._describe()} That is over KafkaSource.max_malformed, a share of "
                f"{self._share:g}. Mend the producer, and raise it to get past them."
            ) from None

    def _describe(self) -> str:
        (partition, offset), cause = min(self.malformed.items())
        return (
            f"{len(self.malformed):,} new messages of {self._topic!r} are malformed, such as "
            f"offset {offset:,} of partition {partition}: {cause}."
        )


def _unless_empty(attempt: Callable[[Sequence[Place]], T], places: Sequence[Place]) -> T | None:
    try:
        return attempt(places) if places else None
    except NoRows:
        return None


def _sound_sample(
    attempt: Callable[[Sequence[Place]], T], places: Sequence[Place], most: int
) -> Sequence[Place]:
    """The longest run of messages that is accepted, from either end, and by halves."""
    count = min(most, len(places) // 2)
    while count:
        for sample in (places[:count], places[-count:]):
            with contextlib.suppress(DataError):
                attempt(sample)
                return sample
        count //= 2
    return []
