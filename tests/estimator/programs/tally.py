"""An Estimator whose table counts how often each row was trained, beside a small network.

While the file `gate` exists, the chief waits after step --hold, and makes the file `held`.
"""

import argparse
import json
import os
import time

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
ROWS, BATCH = 240, 4
X = np.random.RandomState(0).randn(ROWS, 3).astype(np.float32)
parser = argparse.ArgumentParser()
parser.add_argument("--model_dir", default="run")
parser.add_argument("--hold", type=int, default=0)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--together", action="store_true")
parser.add_argument("--generator", action="store_true")
parser.add_argument("--plan", default="train")
FLAGS = parser.parse_args()


def input_fn(config):
    workers, rank = config.num_worker_replicas, config.task_id + (config.task_type == "worker")
    if FLAGS.generator:
        rows = tf.data.Dataset.from_generator(lambda: range(ROWS), tf.int64, [])
    else:
        rows = tf.data.Dataset.range(ROWS)
    own = rows.shard(workers, rank % workers).shuffle(50, seed=1).repeat(FLAGS.epochs)
    return own.batch(BATCH).map(lambda row: ({"row": row, "x": tf.gather(X, row)}, row % 2))


def eval_input_fn():
    rows = np.arange(ROWS)
    return tf.data.Dataset.from_tensors(({"row": rows, "x": X}, rows % 2))


def model_fn(features, labels, mode, config):
    parts = v1.fixed_size_partitioner(2)
    seen = v1.get_variable("seen", [ROWS, 1], initializer=tf.zeros_initializer(), partitioner=parts)
    counts = v1.nn.embedding_lookup(seen, features["row"], partition_strategy="div")
    vectors = tf.gather(v1.get_variable("net/table", [7, 3]), features["row"] % 7)
    x = v1.layers.batch_normalization(features["x"], training=mode == "train", name="net/norm")
    hidden = v1.layers.dropout(x + vectors, 0.2, training=mode == "train")
    logits = v1.layers.dense(hidden, 1, name="net/logit")[:, 0]
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"count": counts[:, 0]})
    loss = v1.losses.sigmoid_cross_entropy(labels, logits)
    if mode == "eval":
        metrics = {"count": v1.metrics.mean(counts)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    counter, hooks = v1.train.GradientDescentOptimizer(1.0), []
    if FLAGS.together:
        counter = v1.train.SyncReplicasOptimizer(counter, config.num_worker_replicas)
        hooks.append(counter.make_session_run_hook(config.is_chief))
    updates = [
        counter.minimize(-tf.reduce_sum(counts), v1.train.get_global_step()),
        v1.train.AdamOptimizer(0.01).minimize(loss, var_list=v1.trainable_variables("net")),
        *v1.get_collection(v1.GraphKeys.UPDATE_OPS),
    ]
    return tf.estimator.EstimatorSpec(
        mode, loss=loss, train_op=tf.group(updates), training_hooks=[*hooks, Hold()]
    )


class Hold(v1.train.SessionRunHook):
    def before_run(self, context):
        return v1.train.SessionRunArgs(v1.train.get_global_step())

    def after_run(self, context, values):
        if FLAGS.hold and values.results + 1 >= FLAGS.hold and os.path.exists("gate"):
            open("held", "w").close()
            while os.path.exists("gate"):
                time.sleep(0.01)


def serving_input_fn():
    given = {"row": v1.placeholder(tf.int64, [None]), "x": v1.placeholder(tf.float32, [None, 3])}
    return tf.estimator.export.ServingInputReceiver(given, given)


def train_and_evaluate(estimator):
    exporters = [
        tf.estimator.FinalExporter("final", serving_input_fn),
        tf.estimator.LatestExporter("latest", serving_input_fn),
    ]
    result = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(input_fn, max_steps=ROWS // BATCH),
        tf.estimator.EvalSpec(eval_input_fn, None, None, None, exporters, 0, 0),
    )
    return result and float(result[0]["count"])


def rounds(estimator):
    counts = []
    for _ in range(3):
        estimator.train(input_fn, steps=20)
        counts.append(float(estimator.evaluate(eval_input_fn)["count"]))
    return [*counts, sum(float(row["count"]) for row in estimator.predict(eval_input_fn))]


def train(estimator):
    return int(estimator.train(input_fn).get_variable_value("global_step"))


settings = tf.estimator.RunConfig(FLAGS.model_dir, save_checkpoints_steps=10)
print(json.dumps(globals()[FLAGS.plan](tf.estimator.Estimator(model_fn, config=settings))))
