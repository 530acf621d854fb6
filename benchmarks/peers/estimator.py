"""The embedding model as Estimator's DNNClassifier: a chief, a second worker and one ps."""

import multiprocessing
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import data
from benchmarks.order import Order
from benchmarks.peers import tf_parts
from benchmarks.peers.meter import Meter
from benchmarks.peers.tasks import Cluster, run_cluster

v1 = tf.compat.v1
CHIEF_READY = multiprocessing.Event()
WORKER_JOINED = multiprocessing.Event()


class ChiefHook(v1.train.SessionRunHook):
    def __init__(self, order: Order) -> None:
        self._meter = Meter(order)

    def after_create_session(self, session: Any, coord: Any) -> None:
        CHIEF_READY.set()

    def before_run(self, run_context: Any) -> Any:
        return v1.train.SessionRunArgs(v1.train.get_global_step())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        examples = int(run_values.results) * data.CLICK_BATCH
        if WORKER_JOINED.is_set() and self._meter.finished(examples):
            os._exit(0)


class WorkerHook(v1.train.SessionRunHook):
    def begin(self) -> None:
        # A worker that finds no variables sleeps for 30 s before it looks again.
        CHIEF_READY.wait()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        WORKER_JOINED.set()


def inputs(order: Order, share: int) -> tuple[dict[str, tf.SparseTensor], tf.Tensor]:
    """Gives the columns sparse already, which spares 26 conversions a step."""
    ids, labels = data.clicks(order.clicks_dir)
    rows = tf_parts.batches((ids[share::2], labels[share::2]), data.CLICK_BATCH, order.seed)
    ids, labels = v1.data.make_one_shot_iterator(rows).get_next()
    places = np.stack([np.arange(data.CLICK_BATCH), np.zeros(data.CLICK_BATCH, np.int64)], axis=1)
    columns = tf.unstack(tf.cast(ids, tf.int64), axis=1)
    return {
        name: tf.SparseTensor(places, column, [data.CLICK_BATCH, 1])
        for name, column in zip(data.COLUMNS, columns, strict=True)
    }, labels


def task(order: Order, cluster: Cluster, job: str, index: int) -> None:
    config = tf_parts.session_config(order)
    server = tf.distribute.Server(cluster, job, index, config=config)
    if job == "ps":
        server.join()
    config.device_filters.extend(["/job:ps", f"/job:{job}"])
    columns = [
        tf.feature_column.embedding_column(
            tf.feature_column.categorical_column_with_identity(name, data.TABLE_ROWS),
            data.TABLE_WIDTH,
            combiner="sum",
            use_safe_embedding_lookup=False,
        )
        for name in data.COLUMNS
    ]
    classifier = tf.estimator.DNNClassifier(
        list(data.CLICK_HIDDEN),
        columns,
        optimizer=lambda: tf.keras.optimizers.legacy.Adagrad(data.ADAGRAD_RATE),
        config=tf.estimator.RunConfig(
            model_dir=str(Path(order.folder, "model")),
            session_config=config,
            save_summary_steps=0,
            save_checkpoints_secs=None,
            log_step_count_steps=None,
        ),
    )
    hook = ChiefHook(order) if job == "chief" else WorkerHook()
    classifier.train(lambda: inputs(order, int(job == "worker")), hooks=[hook])


if __name__ == "__main__":
    run_cluster(task, Order.from_command_line(), chief=1, worker=1, ps=1)
