"""Reads a topic's offsets, and its messages between given offsets. It commits nothing."""

import functools
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

from trainer.errors import ConfigError, DataError, StorageOutage

if TYPE_CHECKING:
    from confluent_kafka import Consumer, KafkaError

# By partition: the first offset, and the one after the last.
Offsets: TypeAlias = dict[int, tuple[int, int]]
OUTAGE_SECS = 60.0
_REQUEST_SECS, _POLL_SECS, _BATCH = 5.0, 0.005, 10_000
# The run's checkpoints hold its place, and a part must have the same messages each time.
FIXED_OPTIONS = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
}
_DEFAULT_OPTIONS = {
    "group.id": "trainer",
    "isolation.level": "read_committed",
    # A fetch that waits at the end of a partition holds up the next request.
    "fetch.wait.max.ms": 10,
    "fetch.queue.backoff.ms": 10,
    "reconnect.backoff.max.ms": 1000,
    "log_level": 0,
}


class Unreachable(DataError):
    """The brokers are away. A job that follows waits for them, and any other may be restarted."""

    exit_code = StorageOutage.exit_code


class Topic:
    """One topic. It connects on first use, and any thread may use it."""

    def __init__(self, servers: str, name: str, options: Mapping[str, object]) -> None:
        self.name = name
        self._servers, self._options = servers, options
        self._lock = threading.Lock()
        self._trouble = "no answer"

    def offsets(self, patience: float = OUTAGE_SECS) -> Offsets:
        """What each partition has now, leaving out open transactions."""
        consumer, deadline = self._consumer, time.monotonic() + patience
        from confluent_kafka import KafkaException

        with self._lock:
            while time.monotonic() < deadline:
                try:
                    if found := self._ask_offsets():
                        return found
                except KafkaException as error:
                    self._note(error.args[0])
                # This delivers the errors that say more, such as a refused password.
                consumer.poll(0.2)
        raise self._unreachable(patience)

    def messages(self, wanted: Offsets) -> Iterator[tuple[int, int, bytes | None]]:
        """Yields each message's partition, offset and value, in the order of those two."""
        from confluent_kafka import TopicPartition

        with self._lock:
            for partition, (start, stop) in sorted(wanted.items()):
                self._consumer.assign([TopicPartition(self.name, partition, start)])
                try:
                    yield from self._read(partition, start, stop)
                finally:
                    self._consumer.unassign()

    def _read(
        self, partition: int, start: int, stop: int
    ) -> Iterator[tuple[int, int, bytes | None]]:
        """Compaction and transactions leave gaps, so the end may show only by what follows it."""
        heard = time.monotonic()
        while start < stop:
            for message in self._consumer.consume(min(_BATCH, stop - start), _POLL_SECS):
                error, offset = message.error(), message.offset()
                if error and error.code() != error._PARTITION_EOF:  # noqa: SLF001
                    self._note(error)
                elif offset >= stop:
                    return
                elif not error and offset >= start:
                    start, heard = offset + 1, time.monotonic()
                    yield partition, offset, message.value()
            if time.monotonic() > heard + OUTAGE_SECS:
                raise self._unreachable(OUTAGE_SECS)

    def _ask_offsets(self) -> Offsets | None:
        from confluent_kafka import TopicPartition

        found = self._consumer.list_topics(self.name, _REQUEST_SECS).topics[self.name]
        if found.error and not found.error.retriable() and "LEADER" not in found.error.name():
            raise DataError(
                f"The topic {self.name!r} cannot be read on {self._servers}: {found.error.str()}. "
                "Check its name, and that this user may read it."
            )
        ask = functools.partial(self._consumer.get_watermark_offsets, timeout=_REQUEST_SECS)
        offsets = {number: ask(TopicPartition(self.name, number)) for number in found.partitions}
        return offsets if all(offsets.values()) else None

    @functools.cached_property
    def _consumer(self) -> "Consumer":
        try:
            from confluent_kafka import Consumer, KafkaException
        except ImportError:
            raise ConfigError(
                "KafkaSource needs the extra `kafka`. In the trainer's checkout, run "
                "`pip install '.[kafka]'`."
            ) from None
        own = {"bootstrap.servers": self._servers, "error_cb": self._note, **FIXED_OPTIONS}
        try:
            return Consumer({**_DEFAULT_OPTIONS, **self._given, **own})
        except KafkaException as error:
            cause = self._without_secrets(error.args[0].str())
            raise ConfigError(
                f"KafkaSource.options cannot be used: {cause}. Correct that."
            ) from None

    @functools.cached_property
    def _given(self) -> dict[str, object]:
        """The options, with the value of the variable for each that is like ${NAME}."""
        given = dict(self._options)
        for key, value in self._options.items():
            if match := re.fullmatch(r"\$\{(\w+)\}", str(value)):
                if match[1] not in os.environ:
                    raise ConfigError(
                        f"KafkaSource.options has {key!r} from {match[1]}. Set that variable."
                    )
                given[key] = os.environ[match[1]]
        return given

    def _note(self, error: "KafkaError") -> None:
        is_vague = error.name() in ("_ALL_BROKERS_DOWN", "_TIMED_OUT")
        if not is_vague:
            self._trouble = self._without_secrets(error.str())

    def _without_secrets(self, text: str) -> str:
        for value in self._given.values():
            if isinstance(value, str) and value:
                text = re.sub(rf"(?<![\w.]){re.escape(value)}(?![\w.])", "...", text)
        return text

    def _unreachable(self, secs: float) -> Unreachable:
        # The same words each time, so that a job that waits says them once.
        cause = re.sub(r" \(after \d+ms.*", "", self._trouble)
        return Unreachable(
            f"The topic {self.name!r} on {self._servers} has been out of reach for {secs:g} s: "
            f"{cause}. Check the brokers, and KafkaSource.options."
        )
