"""The embedding model in one process, fed from files by tf.data.

The step is tuned by hand as the trainer tunes it (one fused table, unique ids, sparse updates),
so that the comparison is between the pipelines.
"""

from pathlib import Path

import tensorflow as tf

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers import tf_parts
from benchmarks.peers.meter import Meter

NAMES = (*data.COLUMNS, "label")
SHUFFLED_ROWS = 32 * data.CLICK_BATCH
STEPS_A_CALL = 20


def pipeline(order: Order) -> tf.data.Dataset:
    """Batches of ids with the label last. Shuffles decoded blocks: rows one by one are slow."""
    kind = order.settings["format"]
    paths = sorted(map(str, Path(order.clicks_dir).glob(f"*.{kind}")))

    def records(path: tf.Tensor) -> tf.data.Dataset:
        if kind == "csv":
            rows = tf.data.TextLineDataset(path, buffer_size=1 << 20).skip(1)
        else:
            rows = tf.data.TFRecordDataset(path, buffer_size=1 << 20)
        return rows.batch(data.CLICK_BATCH, drop_remainder=True)

    def decode(rows: tf.Tensor) -> tf.Tensor:
        if kind == "csv":
            return tf.stack(tf.io.decode_csv(rows, [0] * len(NAMES), use_quote_delim=False), 1)
        parsed = tf.io.parse_example(rows, dict.fromkeys(NAMES, tf.io.FixedLenFeature([], "int64")))
        return tf.cast(tf.stack([parsed[name] for name in NAMES], 1), tf.int32)

    def mix(blocks: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(blocks, [SHUFFLED_ROWS, len(NAMES)])
        return tf.reshape(tf.gather(rows, tf.random.shuffle(tf.range(SHUFFLED_ROWS))), blocks.shape)

    calls = tf.data.AUTOTUNE if order.settings["parallel"] else None
    blocks = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    blocks = blocks.interleave(records, len(paths), num_parallel_calls=calls).map(decode, calls)
    if order.settings.get("cache"):
        blocks = blocks.cache(str(Path(order.folder, "cache")))
        blocks.reduce(0, lambda count, _: count + 1)
    blocks = blocks.repeat().shuffle(64).batch(SHUFFLED_ROWS // data.CLICK_BATCH, True)
    return blocks.map(mix).unbatch().prefetch(2 * STEPS_A_CALL)


def main(order: Order) -> None:
    tf_parts.set_threads(order)
    tables = len(data.COLUMNS)
    table = tf.Variable(tf.random.normal([tables * data.TABLE_ROWS, data.TABLE_WIDTH], 0, 0.05))
    weights = tf_parts.dense_weights([tables * data.TABLE_WIDTH, *data.CLICK_HIDDEN, 1], order.seed)
    table_sums, *sums = (tf.Variable(tf.fill(w.shape, 0.1)) for w in (table, *weights))
    iterator = iter(pipeline(order))

    def step(rows: tf.Tensor) -> None:
        ids, places = tf.unique(tf.reshape(rows[:, :-1] + tf.range(tables) * data.TABLE_ROWS, [-1]))
        vectors = tf.reshape(tf.gather(tf.gather(table, ids), places), [data.CLICK_BATCH, -1])
        logits = tf_parts.dense_logits(weights, vectors)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(rows[:, -1:], tf.float32), logits)
        spread, *dense = tf.gradients(tf.reduce_mean(losses), [vectors, *weights])
        spread = tf.reshape(spread, [-1, data.TABLE_WIDTH])
        tf.raw_ops.ResourceSparseApplyAdagrad(
            var=table.handle,
            accum=table_sums.handle,
            lr=data.ADAGRAD_RATE,
            grad=tf.math.unsorted_segment_sum(spread, places, tf.size(ids)),
            indices=ids,
        )
        for weight, total, gradient in zip(weights, sums, dense, strict=True):
            tf.raw_ops.ResourceApplyAdagrad(
                var=weight.handle, accum=total.handle, lr=data.ADAGRAD_RATE, grad=gradient
            )

    @tf.function
    def steps() -> None:
        for _ in tf.range(STEPS_A_CALL):
            step(next(iterator))

    meter, examples = Meter(order), 0
    while True:
        steps()
        examples += STEPS_A_CALL * data.CLICK_BATCH
        if meter.finished(examples):
            return


if __name__ == "__main__":
    main(Order.from_command_line())
