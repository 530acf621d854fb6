"""The Estimator, for TensorFlow 2.15: `python before.py ADULT_FOLDER MODEL_DIR`.

It also leaves its predictions for adult.test in MODEL_DIR/predictions.txt.
"""

import os
import sys

import census
import numpy as np
import tensorflow.compat.v1 as tf


def model_fn(features, labels, mode):
    logits = census.network(features, mode == tf.estimator.ModeKeys.TRAIN)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, {"probability": tf.sigmoid(logits)})
    loss = tf.losses.sigmoid_cross_entropy(labels, logits)
    optimizers = {"wide": tf.train.FtrlOptimizer(0.1), "deep": tf.train.AdagradOptimizer(0.05)}
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    for scope, optimizer in optimizers.items():
        updates.append(optimizer.minimize(loss, var_list=tf.trainable_variables(scope)))
    with tf.control_dependencies(updates):
        train_op = tf.assign_add(tf.train.get_global_step(), 1)
    hook = tf.train.LoggingTensorHook(["mean_prediction"], every_n_iter=100)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=[hook])


if __name__ == "__main__":
    folder, model_dir = sys.argv[1:]
    tf.logging.set_verbosity(tf.logging.INFO)
    config = tf.estimator.RunConfig(model_dir, keep_checkpoint_max=1)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    estimator.train(lambda: census.input_fn(os.path.join(folder, "adult.data")))
    rows = estimator.predict(lambda: census.input_fn(os.path.join(folder, "adult.test")))
    np.savetxt(os.path.join(model_dir, "predictions.txt"), [r["probability"] for r in rows], "%.7f")
