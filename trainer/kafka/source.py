"""`KafkaSource`: the settings of a topic, and of the table that its messages make."""

import re
from collections.abc import Mapping, Sequence

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.kafka.parts import TopicParts
from trainer.kafka.topic import FIXED_OPTIONS, Topic
from trainer.sources.files import File
from trainer.sources.table import MAX_VOCABULARY, TableSource
from trainer.sources.tables.settings import Missing


class KafkaSource(TableSource):
    """A topic whose messages are JSON objects, each a row. The column settings are TableSource's.

    `options` go to the client, and a value like '${NAME}' is that environment variable's. A new run
    begins at the `start` of the topic: 'earliest' or 'latest'. Training stops at a share of
    `max_malformed` messages that cannot be used.
    """

    # They are left out of the run's config.gin.
    secret_parameters = ("options",)

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str,
        label: str | Sequence[str],
        *,
        options: Mapping[str, object] | None = None,
        start: str = "earliest",
        max_malformed: float = 0.01,
        weight: str | None = None,
        task: str | None = None,
        types: Mapping[str | int, str] | None = None,
        features: Sequence[str] | None = None,
        keys: bool = False,
        missing: Missing = (),
        max_vocabulary: int = MAX_VOCABULARY,
        hash_buckets: int | None = None,
        date_format: str | None = None,
    ) -> None:
        if not (isinstance(topic, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic)):
            raise ConfigError(f"KafkaSource.topic is {topic!r}. Give the name of one topic.")
        if label is None:
            raise ConfigError("KafkaSource.label is None. Give a field's name, or [] for no label.")
        if not isinstance(options, Mapping | None):
            raise ConfigError("KafkaSource.options is no dict. Give one like {'client.id': 'a'}.")
        for name in (options or {}).keys() & {*FIXED_OPTIONS, "bootstrap.servers"}:
            raise ConfigError(
                f"KafkaSource.options has {name!r}, which the trainer sets itself. Remove it. "
                "KafkaSource.servers and KafkaSource.start say where to read."
            )
        hosts = ",".join(checks.names("KafkaSource.servers", servers))
        if not hosts:
            raise ConfigError("KafkaSource.servers is empty. Give a broker's host:port.")
        super().__init__(
            topic,
            label=label,
            weight=weight,
            task=task,
            types=types,
            features=features,
            keys=keys,
            missing=missing,
            max_vocabulary=max_vocabulary,
            hash_buckets=hash_buckets,
            date_format=date_format,
            encoding="utf-8",
        )
        self._label_fields = checks.names("KafkaSource.label", label)
        self._topic = Topic(hosts, topic, options or {})
        self._start = checks.choice("KafkaSource.start", start, ("earliest", "latest"))
        self._max_malformed = checks.number("KafkaSource.max_malformed", max_malformed, 0)
        if max_malformed > 1:
            raise ConfigError(
                f"KafkaSource.max_malformed is {max_malformed}. Give a share, up to 1."
            )

    def own_parts(self, accepted: Sequence[str], follows: bool) -> TopicParts:
        return TopicParts(
            self,
            self._topic,
            labels=self._label_fields,
            from_latest=self._start == "latest",
            max_malformed=self._max_malformed,
            accepted=accepted,
            follows=follows,
        )

    def find_files(self, *, required: bool = True) -> list[File]:
        raise ConfigError(
            "KafkaSource is for Trainer.train_data only. To score a stream, set "
            "Trainer.evaluate_parts, or give Trainer.eval_data a TableSource."
        )
