"""Parses blocks of records into arrays, several blocks at once."""

import collections
import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from trainer.errors import DataError
from trainer.schema import Feature
from trainer.sources.cache.rows import Chunk, Ragged
from trainer.sources.cached import converted
from trainer.sources.records import examples, inspection
from trainer.sources.records.framing import RecordBlock

v1 = tf.compat.v1


@dataclasses.dataclass(frozen=True)
class Parsed:
    """`absent` says which records lack a key, for the keys that some of them lack."""

    block: RecordBlock
    chunk: Chunk
    absent: Mapping[str, np.ndarray]


def parse_blocks(
    blocks: Iterable[RecordBlock], features: Mapping[str, Feature], required: Collection[str]
) -> Iterator[Parsed]:
    """Each block with its features, in order. A record may lack those that are not `required`."""
    threads = min(8, os.cpu_count() or 1)
    parser = _parser(tuple(features.items()), tuple(required))
    pending: collections.deque[concurrent.futures.Future] = collections.deque()
    with concurrent.futures.ThreadPoolExecutor(threads, "parse") as pool:
        for block in blocks:
            pending.append(pool.submit(parser.parse, block))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@functools.lru_cache(maxsize=4)
def _parser(features: tuple[tuple[str, Feature], ...], required: tuple[str, ...]) -> "_Parser":
    """Making one takes longer than a small shard does to parse."""
    return _Parser(dict(features), required)


class _Parser:
    def __init__(self, features: Mapping[str, Feature], required: Collection[str]) -> None:
        self._features = features
        # As a list of any length, which is slower, a key may be absent or empty.
        self._listed = {
            name: Feature(dtype=examples.stored_type(feature).name, shape=(None,))
            for name, feature in features.items()
            if not (name in required or feature.is_sequence or examples.is_packed(feature))
        }
        with tf.Graph().as_default() as graph:
            self._serialized = v1.placeholder(tf.string, [None])
            self._fetches, self._lenient = (
                {
                    name: Ragged(value.values, value.row_lengths())
                    if isinstance(value, tf.RaggedTensor)
                    else value
                    for name, value in examples.parse(self._serialized, wanted).items()
                }
                for wanted in (features, {**features, **self._listed})
            )
        # With -1, each call runs on the thread that made it.
        config = v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self.session = v1.Session(graph=graph, config=config)

    def parse(self, block: RecordBlock) -> Parsed:
        fetches, absent = self._fetches, {}
        try:
            parsed = self.session.run(fetches, {self._serialized: np.array(block.records, object)})
        except (tf.errors.OpError, UnicodeDecodeError) as error:
            if fetches is self._lenient:
                raise self._explain(block, str(error).split("\n\n")[0]) from None
            self._fetches = self._lenient
            return self.parse(block)
        for name in self._listed if fetches is self._lenient else ():
            (values, lengths), empty = parsed[name], examples.absent(self._features[name])
            if not np.isin(lengths, (0, empty.size)).all():
                raise self._explain(block, f"{name!r} has another length")
            parsed[name] = np.repeat(empty[None], len(lengths), 0).astype(values.dtype)
            parsed[name][lengths > 0] = values.reshape(-1, *empty.shape)
            absent[name] = lengths == 0
        chunk = {
            name: converted(parsed[name], feature, f"{name!r} in {block.path}")
            for name, feature in self._features.items()
        }
        return Parsed(block, chunk, {name: rows for name, rows in absent.items() if rows.any()})

    def _explain(self, block: RecordBlock, cause: str) -> DataError:
        return inspection.explain(block, self._features, cause, optional=self._listed)
