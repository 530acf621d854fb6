"""An ordinary Estimator program with a logging hook, for TensorFlow 2.15 and the trainer alike."""

import os
from pathlib import Path

import tensorflow as tf

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers import tf_parts
from benchmarks.peers.meter import Meter

v1 = tf.compat.v1
SMALL_BATCH, SMALL_COLUMNS = 128, 4
# By then each set of summaries and logs has been fetched once.
WARM_UP_STEPS = 220


def timing_hook(
    order: Order, config: tf.estimator.RunConfig, batch: int
) -> v1.train.SessionRunHook:
    """A logging hook. It ends the chief after a window in which every worker has trained."""
    meter, joined = Meter(order), Path(order.folder, "joined")

    def describe(values: dict[str, int]) -> str:
        step = int(values["global_step"])
        is_steady = step > WARM_UP_STEPS and (config.num_worker_replicas == 1 or joined.exists())
        if not config.is_chief:
            joined.touch()
        elif is_steady and meter.finished(step * batch):
            os._exit(0)
        return f"step {step}"

    return v1.train.LoggingTensorHook(
        {"global_step": "global_step/Read/ReadVariableOp:0"}, 50, formatter=describe
    )


class EveryStep(v1.train.SessionRunHook):
    """A hook of the program's own, which nobody can know to be idle."""

    def after_run(
        self, run_context: v1.train.SessionRunContext, run_values: v1.train.SessionRunValues
    ) -> None:
        pass


def small_model(features: tf.Tensor, labels: tf.Tensor, mode: str) -> tf.estimator.EstimatorSpec:
    table = v1.get_variable("table", [data.TABLE_ROWS, data.TABLE_WIDTH])
    vectors = tf.nn.embedding_lookup(table, features[:, :SMALL_COLUMNS])
    hidden = v1.layers.dense(v1.layers.flatten(vectors), 64, tf.nn.relu)
    loss = v1.losses.sigmoid_cross_entropy(labels, v1.layers.dense(hidden, 1)[:, 0])
    optimizer = v1.train.AdagradOptimizer(data.ADAGRAD_RATE)
    train_op = optimizer.minimize(loss, v1.train.get_global_step())
    logging = v1.train.LoggingTensorHook({"loss": loss, "mean": tf.reduce_mean(hidden)}, 100)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=[logging])


def canned_model(config: tf.estimator.RunConfig) -> tf.estimator.Estimator:
    columns = [
        tf.feature_column.embedding_column(
            tf.feature_column.categorical_column_with_identity(name, data.TABLE_ROWS),
            data.TABLE_WIDTH,
        )
        for name in data.COLUMNS
    ]
    return tf.estimator.DNNClassifier(list(data.CLICK_HIDDEN), columns, config=config)


def main(order: Order) -> None:
    config = tf.estimator.RunConfig(str(Path(order.folder, "model")))
    is_small = order.settings["model"] != "canned"
    batch = SMALL_BATCH if is_small else data.CLICK_BATCH

    def input_fn() -> tf.data.Dataset:
        ids, labels = data.clicks(order.clicks_dir)
        rows = tf_parts.batches((ids[:100_000], labels[:100_000]), batch, int(config.is_chief))
        if is_small:
            return rows
        return rows.map(
            lambda x, y: (dict(zip(data.COLUMNS, tf.unstack(x, axis=1), strict=True)), y)
        )

    hooks = [timing_hook(order, config, batch)]
    hooks += [EveryStep()] if order.settings["model"] == "hooked" else []
    tf.estimator.train_and_evaluate(
        tf.estimator.Estimator(small_model, config=config) if is_small else canned_model(config),
        tf.estimator.TrainSpec(input_fn, hooks=hooks),
        tf.estimator.EvalSpec(input_fn),
    )


if __name__ == "__main__":
    main(Order.from_command_line())
