"""Leaves out the messages of a part that cannot be trained on, up to a limit."""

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


class Sieve:
    """Allows a `share` of malformed messages, less the `excess` that earlier parts have left."""

    def __init__(self, topic: str, messages: Messages, share: float, excess: float) -> None:
        self.malformed = dict(messages.malformed)
        self._topic, self._share, self._places = topic, share, list(messages.lines)
        self._allowed = share * (len(self._places) + len(self.malformed)) - excess

    @property
    def excess(self) -> float:
        return max(len(self.malformed) - self._allowed, 0)

    def sift(self, attempt: Callable[[Sequence[Place]], T], *, may_drop: bool) -> T | None:
        """What `attempt` gives for the usable messages. None if they make no rows.

        It raises DataError for messages that it refuses. If it `may_drop` those, they are found.
        """
        self._check_limit()
        try:
            outcome = _unless_empty(attempt, self._places)
        except DataError as error:
            if not may_drop:
                raise
            self._find_refused(attempt, self._places, error)
            outcome = _unless_empty(attempt, [p for p in self._places if p not in self.malformed])
        if self.malformed:
            _log.warning("%s They are skipped.", self._describe())
        return outcome

    def _find_refused(
        self, attempt: Callable[[Sequence[Place]], T], places: Sequence[Place], error: DataError
    ) -> None:
        if len(places) == 1:
            self.malformed[places[0]] = str(error).rstrip(".")
            self._check_limit()
            return
        for half in (places[: len(places) // 2], places[len(places) // 2 :]):
            try:
                _unless_empty(attempt, half)
            except DataError as refusal:
                self._find_refused(attempt, half, refusal)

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
