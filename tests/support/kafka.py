"""librdkafka's own broker on loopback."""

import contextlib
import json
import subprocess
import sys

from confluent_kafka import Producer

TOPIC = "events"


class Broker:
    """Its topic has four partitions, each of which keeps only its last 5 MB."""

    def __init__(self, address=None):
        where = {"bootstrap.servers": address} if address else {"test.mock.num.brokers": 1}
        self._owner = Producer({**where, "log_level": 0})
        (found,) = self._owner.list_topics(timeout=30).brokers.values()
        self.address = f"{found.host}:{found.port}"

    @classmethod
    @contextlib.contextmanager
    def in_process(cls):
        """One in a process of its own, whose `pid` can be signalled."""
        code = f"from {__name__} import Broker; b = Broker(); print(b.address, flush=True); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
            try:
                broker = cls(process.stdout.readline().strip())
                broker.pid = process.pid
                yield broker
            finally:
                process.kill()

    def send(self, values, partition=None, producer=None):
        """Each value is a dict, bytes or None. They go to the partitions in turn."""
        producer = producer or self._owner
        for index, value in enumerate(values):
            value = json.dumps(value).encode() if isinstance(value, dict) else value
            producer.produce(TOPIC, value, partition=index % 4 if partition is None else partition)
            if index % 50_000 == 49_999:
                producer.flush(60)
        assert not producer.flush(60)

    def producer(self, **options):
        return Producer({"bootstrap.servers": self.address, **options})

    def transact(self, values):
        producer = self.producer(**{"transactional.id": "test"})
        producer.init_transactions(30)
        producer.begin_transaction()
        self.send(values, producer=producer)
        producer.commit_transaction(30)


def rows(start, stop, **more):
    return [{"row": row, "x": row / 8, "y": row % 2, **more} for row in range(start, stop)]
