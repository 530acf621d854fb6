"""An Estimator of each kind. It knows nothing of the trainer, and runs on TensorFlow 2.15 too.

Usage: kinds.py ROOT MAX_STEPS KIND...   Each kind's model_dir is ROOT/KIND.
"""

import os
import sys

import numpy as np
import tensorflow as tf

v1, columns = tf.compat.v1, tf.feature_column
ROWS, BATCH, IDS = 200, 8, 23
WORDS = ["red", "green", "blue", "grey"]
KINDS = {}


def kind(make):
    KINDS[make.__name__] = make
    return make


def rows():
    random = np.random.RandomState(0)
    x, ids = random.randn(ROWS, 3).astype(np.float32), random.randint(0, IDS, (ROWS, 2))
    words = np.array([*WORDS, "pink"], object)[random.randint(0, 5, ROWS)]
    labels = (x[:, 0] + ids[:, 0] % 2 - (words == "red") > 0.3).astype(np.int32)
    return {"x": x, "ids": ids, "word": words}, labels


def input_fn():
    return tf.data.Dataset.from_tensor_slices(rows()).repeat().batch(BATCH)


def config():
    return tf.estimator.RunConfig(keep_checkpoint_max=20)


def logits_of(features, mode, partitioner=None):
    table = v1.get_variable("table", [IDS, 4], partitioner=partitioner)
    vectors = tf.reshape(v1.nn.embedding_lookup(table, features["ids"]), [-1, 8])
    hidden = v1.layers.dense(tf.concat([features["x"], vectors], 1), 6, tf.nn.tanh, name="hidden")
    return v1.layers.dense(hidden, 1, name="logit")[:, 0]


def custom(minimize, logits_of=logits_of, **options):
    """`minimize` makes the train_op from the loss and the global step."""

    def model_fn(features, labels, mode):
        logits = logits_of(features, mode)
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, {"probability": tf.sigmoid(logits)})
        loss = v1.losses.sigmoid_cross_entropy(labels, logits) + v1.losses.get_regularization_loss()
        accuracy = v1.metrics.accuracy(labels, tf.cast(logits > 0, tf.int32))
        v1.summary.scalar("accuracy", accuracy[1])
        if mode == "eval":
            return tf.estimator.EstimatorSpec(
                mode, loss=loss, eval_metric_ops={"accuracy": accuracy}
            )
        train_op = minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return lambda folder, settings=None: tf.estimator.Estimator(
        model_fn, folder, settings or config(), **options
    )


def adam(loss, step):
    return v1.train.AdamOptimizer(0.01).minimize(loss, step)


def adagrad(loss, step):
    return v1.train.AdagradOptimizer(0.1).minimize(loss, step)


KINDS["adam"] = custom(adam)


@kind
def clipped_with_a_schedule(folder):
    def minimize(loss, step):
        rate = v1.train.exponential_decay(0.1, step, 10, 0.8, staircase=True)
        optimizer = v1.train.MomentumOptimizer(rate, 0.9, use_nesterov=True)
        gradients, variables = zip(*optimizer.compute_gradients(loss), strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, 0.2)
        return optimizer.apply_gradients(zip(clipped, variables, strict=True), step)

    return custom(minimize)(folder)


@kind
def partitioned(folder):
    partitioner = v1.fixed_size_partitioner(3)
    return custom(adagrad, lambda *given: logits_of(*given, partitioner))(folder)


@kind
def two_optimizers(folder):
    def minimize(loss, step):
        table, *others = v1.trainable_variables()
        ftrl = v1.train.FtrlOptimizer(0.2, l1_regularization_strength=0.001)
        updates = [
            ftrl.minimize(loss, var_list=[table]),
            v1.train.RMSPropOptimizer(0.01, momentum=0.5).minimize(loss, var_list=others[2:]),
        ]
        with tf.control_dependencies(updates):
            return step.assign_add(1)

    return custom(minimize)(folder)


@kind
def batch_norm_and_averages(folder):
    def normalized(features, mode):
        x = v1.layers.batch_normalization(features["x"], momentum=0.9, training=mode == "train")
        with v1.variable_scope("net", regularizer=lambda weights: 0.001 * tf.nn.l2_loss(weights)):
            return logits_of({**features, "x": x}, mode)

    def minimize(loss, step):
        averaged = [each for each in v1.global_variables() if each.dtype.is_floating]
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            update = adagrad(loss, step)
        with tf.control_dependencies([update]):
            return v1.train.ExponentialMovingAverage(0.9, step).apply(averaged)

    return custom(minimize, normalized)(folder)


class Decaying(v1.train.Optimizer):
    """Adam with weight decay, made of plain assigns, in the way that BERT's is."""

    def __init__(self, rate):
        super().__init__(False, "Decaying")
        self._rate = rate

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        assigns, zeros = [], tf.zeros_initializer()
        for gradient, weights in grads_and_vars:
            mean, square = (
                v1.get_variable(
                    f"{weights.op.name}/{slot}", weights.shape, None, zeros, None, False
                )
                for slot in ("mean", "square")
            )
            new_mean = 0.9 * mean + tf.multiply(0.1, gradient)
            new_square = 0.99 * square + 0.01 * tf.square(gradient)
            move = new_mean / (tf.sqrt(new_square) + 1e-6) + 0.01 * weights
            assigns += [mean.assign(new_mean), square.assign(new_square)]
            assigns.append(weights.assign(weights - self._rate * move))
        return tf.group(assigns)


@kind
def plain_assigns(folder):
    def minimize(loss, step):
        rate = 0.01 * tf.minimum(tf.cast(step, tf.float32) / 10, 1)
        variables = v1.trainable_variables()
        gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
        update = Decaying(rate).apply_gradients(zip(gradients, variables, strict=True))
        # Without this order, Estimator's own result varies.
        with tf.control_dependencies([update]):
            return step.assign_add(1)

    return custom(minimize)(folder)


@kind
def accumulating(folder):
    """It applies the sum of three steps' gradients in a cond."""

    def minimize(loss, step):
        weights, optimizer = v1.trainable_variables()[1:], v1.train.GradientDescentOptimizer(0.1)
        sums = [v1.Variable(tf.zeros(each.shape), False) for each in weights]
        pairs = zip(sums, tf.gradients(loss, weights), strict=True)

        def apply():
            with tf.control_dependencies(
                [optimizer.apply_gradients(zip(sums, weights, strict=True))]
            ):
                return tf.group([each.assign(tf.zeros(each.shape)) for each in sums])

        with tf.control_dependencies([each.assign_add(gradient) for each, gradient in pairs]):
            applied = tf.cond(tf.equal(step.read_value() % 3, 2), apply, tf.no_op)
        with tf.control_dependencies([applied]):
            return step.assign_add(1)

    return custom(minimize)(folder)


@kind
def with_a_snapshot(folder):
    def logits_after_a_snapshot(features, mode):
        scale, before = (v1.get_variable(name, initializer=[1.0, 2.0]) for name in ("scale", "old"))
        with tf.control_dependencies([before.assign(scale.read_value())]):
            return logits_of(features, mode) * tf.reduce_sum(scale.read_value())

    return custom(adagrad, logits_after_a_snapshot)(folder)


@kind
def recurrent(folder):
    def last_state(features, mode):
        vectors = tf.gather(v1.get_variable("table", [IDS, 4]), features["ids"])
        _, state = v1.nn.dynamic_rnn(v1.nn.rnn_cell.GRUCell(3), vectors, dtype=tf.float32)
        return v1.layers.dense(state, 1)[:, 0]

    return custom(adam, last_state)(folder)


@kind
def keras_layers(folder):
    def layered(features, mode):
        layers = tf.keras.layers
        vectors = layers.Flatten()(layers.Embedding(IDS, 4)(features["ids"]))
        hidden = layers.Dense(5, "relu")(tf.concat([features["x"], vectors], 1))
        return layers.Dense(1)(hidden)[:, 0]

    def minimize(loss, step):
        optimizer = tf.keras.optimizers.legacy.Adam(0.01, decay=0.01)
        optimizer.iterations = step
        return optimizer.get_updates(loss, v1.trainable_variables())[0]

    return custom(minimize, layered)(folder)


def wide_columns():
    word = columns.categorical_column_with_vocabulary_list("word", WORDS, num_oov_buckets=1)
    ids = columns.categorical_column_with_identity("ids", IDS)
    return [word, ids, columns.crossed_column(["word", "ids"], 31)]


def deep_columns():
    word, ids, _ = wide_columns()
    numbers = columns.numeric_column("x", [3])
    return [numbers, columns.indicator_column(word), columns.embedding_column(ids, 4)]


@kind
def linear_v2(folder):
    return tf.estimator.LinearClassifier(wide_columns(), folder, config=config())


@kind
def deep_v2(folder):
    return tf.estimator.DNNRegressor([6], deep_columns(), folder, batch_norm=True, config=config())


@kind
def combined_v2(folder):
    return tf.estimator.DNNLinearCombinedClassifier(
        folder, wide_columns(), "Ftrl", deep_columns(), "Adam", [6, 4], config=config()
    )


@kind
def combined_v1(folder):
    return v1.estimator.DNNLinearCombinedClassifier(
        folder,
        wide_columns(),
        dnn_feature_columns=deep_columns(),
        dnn_hidden_units=[6],
        input_layer_partitioner=v1.fixed_size_partitioner(2),
        config=config(),
    )


@kind
def linear_v1(folder):
    return v1.estimator.LinearClassifier(wide_columns(), folder, config=config())


@kind
def deep_v1(folder):
    return v1.estimator.DNNClassifier([6], deep_columns(), folder, config=config())


@kind
def from_keras(folder):
    layers = tf.keras.layers
    inputs = [layers.Input([3], name="x"), layers.Input([2], name="ids", dtype="int64")]
    inputs.append(layers.Input([], name="word", dtype="string"))
    vectors = layers.Flatten(name="flat")(layers.Embedding(IDS, 4, name="table")(inputs[1]))
    joined = layers.Concatenate(name="joined")([inputs[0], vectors])
    model = tf.keras.Model(inputs, layers.Dense(1, "sigmoid", name="out")(joined))
    model.compile(tf.keras.optimizers.legacy.RMSprop(0.01), "binary_crossentropy", ["accuracy"])
    return tf.keras.estimator.model_to_estimator(
        model, model_dir=folder, config=config(), checkpoint_format="saver"
    )


@kind
def for_a_tpu(folder):
    def model_fn(features, labels, mode, params):
        loss = v1.losses.sigmoid_cross_entropy(labels, logits_of(features, mode))
        train_op = adam(loss, v1.train.get_global_step())
        return v1.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    settings = v1.estimator.tpu.RunConfig(model_dir=folder, keep_checkpoint_max=20)
    return v1.estimator.tpu.TPUEstimator(
        model_fn, config=settings, use_tpu=False, train_batch_size=BATCH
    )


@kind
def v1_behavior(folder):
    """It changes the whole process, so it comes last."""
    v1.disable_v2_behavior()

    def by_cond(features, mode):
        logits = logits_of(features, mode)
        assert features["x"].shape[1].value == 3
        return tf.cond(v1.train.get_global_step() < 0, lambda: -logits, lambda: logits * 2)

    return custom(adagrad, by_cond)(folder)


if __name__ == "__main__":
    root, max_steps, *names = sys.argv[1:]
    for name in names or KINDS:
        estimator = KINDS[name](os.path.join(root, name))
        estimator.train(lambda params: input_fn(), max_steps=int(max_steps))
