"""Parses batches of records into arrays, several batches at once."""

import collections
import concurrent.futures
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from trainer import examples
from trainer.schema import Feature
from trainer.sources.records import inspection
from trainer.sources.records.framing import Batch
from trainer.sources.spool import Chunk, Ragged
from trainer.sources.spooled import converted

v1 = tf.compat.v1


def parse_batches(
    batches: Iterable[Batch], features: Mapping[str, Feature]
) -> Iterator[tuple[Batch, Chunk]]:
    """Each batch with its parsed features, in order."""
    threads = min(8, os.cpu_count() or 1)
    parser = _Parser(features)
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    # Not `with session`, which would make its graph the default while this generator waits.
    with (
        contextlib.closing(parser.session),
        concurrent.futures.ThreadPoolExecutor(threads, "parse") as pool,
    ):
        for batch in batches:
            pending.append(pool.submit(parser.parse, batch))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _Parser:
    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = features
        with tf.Graph().as_default() as graph:
            self._serialized = v1.placeholder(tf.string, [None])
            self._fetches = {
                name: Ragged(value.values, value.row_lengths())
                if isinstance(value, tf.RaggedTensor)
                else value
                for name, value in examples.parse(self._serialized, features).items()
            }
        # With -1, each call runs on the thread that made it.
        config = v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self.session = v1.Session(graph=graph, config=config)

    def parse(self, batch: Batch) -> tuple[Batch, Chunk]:
        try:
            feed = {self._serialized: np.array(batch.records, object)}
            parsed = self.session.run(self._fetches, feed)
        except (tf.errors.OpError, UnicodeDecodeError) as error:
            raise inspection.explain(batch, self._features, str(error).split("\n\n")[0]) from None
        return batch, {
            name: converted(parsed[name], feature, f"{name!r} in {batch.path}")
            for name, feature in self._features.items()
        }
