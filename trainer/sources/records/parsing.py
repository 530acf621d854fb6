"""Parses blocks of records into arrays, several blocks at once."""

import collections
import concurrent.futures
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from trainer.schema import Feature
from trainer.sources.cache.rows import Chunk, Ragged
from trainer.sources.cached import converted
from trainer.sources.records import examples, inspection
from trainer.sources.records.framing import RecordBlock

v1 = tf.compat.v1


def parse_blocks(
    blocks: Iterable[RecordBlock], features: Mapping[str, Feature]
) -> Iterator[tuple[RecordBlock, Chunk]]:
    """Each block with its parsed features, in order."""
    threads = min(8, os.cpu_count() or 1)
    parser = _Parser(features)
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    # Not `with session`, which would make its graph the default while this generator waits.
    with (
        contextlib.closing(parser.session),
        concurrent.futures.ThreadPoolExecutor(threads, "parse") as pool,
    ):
        for block in blocks:
            pending.append(pool.submit(parser.parse, block))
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

    def parse(self, block: RecordBlock) -> tuple[RecordBlock, Chunk]:
        try:
            feed = {self._serialized: np.array(block.records, object)}
            parsed = self.session.run(self._fetches, feed)
        except (tf.errors.OpError, UnicodeDecodeError) as error:
            raise inspection.explain(block, self._features, str(error).split("\n\n")[0]) from None
        return block, {
            name: converted(parsed[name], feature, f"{name!r} in {block.path}")
            for name, feature in self._features.items()
        }
