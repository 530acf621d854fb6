"""Things that Estimator programs do. It runs each that is named, and prints what came of it."""

import glob
import itertools
import json
import os
import signal
import sys

import kinds
import numpy as np
import tensorflow as tf

import trainer

trainer.estimator.install()
v1 = tf.compat.v1


def counting(folder, extra=lambda total, loss: {}, **options):
    """Its one weight is the sum of all the numbers that it has been given."""

    def model_fn(features, mode):
        total = v1.get_variable("total", [], initializer=tf.zeros_initializer())
        loss = -total * tf.reduce_sum(tf.cast(features["n"], tf.float32))
        train_op = v1.train.GradientDescentOptimizer(1.0).minimize(loss, v1.train.get_global_step())
        spec = {"loss": loss, "train_op": train_op, **extra(total, loss)}
        return tf.estimator.EstimatorSpec(mode, **spec)

    settings = tf.estimator.RunConfig(save_summary_steps=2, save_checkpoints_steps=4)
    return tf.estimator.Estimator(model_fn, folder, settings, **options)


def numbers():
    return tf.data.Dataset.range(1, 11).map(lambda n: {"n": n})


def total_of(estimator):
    return float(estimator.get_variable_value("total"))


def hooks(folder):
    seen = {"steps": [], "totals": [], "saves": []}

    class Noting(v1.train.SessionRunHook):
        def __init__(self, total, loss):
            self._total, self._loss = total, loss

        def before_run(self, context):
            return v1.train.SessionRunArgs({"loss": self._loss})

        def after_run(self, context, values):
            step = int(context.session.run(v1.train.get_global_step()))
            seen["steps"].append([step, float(values.results["loss"])])
            seen["totals"].append(float(context.session.run(self._total)))
            if step == 6:
                context.request_stop()

        def end(self, session):
            seen["end"] = float(session.run(self._total))

    class Listening(v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            seen["saves"].append(int(step))

    def extra(total, loss):
        v1.summary.scalar("so_far", total)
        scaffold = v1.train.Scaffold(init_fn=lambda _, session: total.load(100, session))
        return {"training_hooks": [Noting(total, loss)], "scaffold": scaffold}

    counting(folder, extra).train(numbers, saving_listeners=[Listening()])
    return seen


def inputs(folder):
    """Each call begins its input again, whichever way that is read."""

    def initializable():
        iterator = v1.data.make_initializable_iterator(numbers())
        v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
        return iterator.get_next()

    queued = v1.estimator.inputs.numpy_input_fn({"n": np.arange(1, 11)}, None, 3, 2, False)
    estimator = counting(folder)
    calls = [(numbers, 3), (initializable, None), (queued, None), (lambda: {"n": 7}, 2)]
    return [total_of(estimator.train(input_fn, steps=steps)) for input_fn, steps in calls]


def warm_starts(folder):
    source = counting(f"{folder}/source").train(numbers).latest_checkpoint()

    def from_checkpoint(total, loss):
        v1.train.init_from_checkpoint(source, {"total": "total"})
        return {}

    made = [
        counting(f"{folder}/warm", warm_start_from=source),
        counting(f"{folder}/mapped", from_checkpoint),
    ]
    return [total_of(estimator.train(numbers, steps=2)) for estimator in made]


def long_input(folder):
    """Once its place has been saved, it deletes a file that it has read, and kills itself."""
    is_first = not os.path.exists(folder)
    for name, lines in {"a": range(1, 101), "b": range(101, 201), "c": range(201, 10**6)}.items():
        if is_first:
            np.savetxt(name, lines, "%d")

    class Killing(v1.train.SessionRunHook):
        def after_run(self, context, values):
            places = [int(os.path.basename(p)) for p in glob.glob(f"{folder}/state/inputs/*/0/*")]
            step = context.session.run(v1.train.get_global_step())
            if is_first and any(300 < place < step - 8 for place in places):
                os.remove("b")
                os.kill(os.getpid(), signal.SIGKILL)
            if not is_first:
                context.request_stop()

    def lines():
        return tf.data.TextLineDataset([*"abc"]).map(lambda line: {"n": tf.strings.to_number(line)})

    estimator = counting(folder).train(lines, [Killing()])
    return [int(estimator.get_variable_value("global_step")), total_of(estimator)]


def shared_stream(folder):
    stream, estimator = itertools.count(1), counting(folder)

    def input_fn():
        return {"n": tf.ensure_shape(tf.numpy_function(lambda: next(stream), [], tf.int64), [])}

    class Stopping(v1.train.SessionRunHook):
        def after_run(self, context, values):
            context.request_stop()

    class Listening(v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            return step > 34

    calls = [{}, {}, {"hooks": [Stopping()]}, {"hooks": [v1.train.StopAtStepHook(9)]}]
    calls += [{"saving_listeners": [Listening()]}, {}]
    return [total_of(estimator.train(input_fn, steps=10, **call)) for call in calls]


def fed_rate(folder):
    def model_fn(features, mode):
        total = v1.get_variable("total", [], initializer=tf.zeros_initializer())
        loss, rate = -total * tf.cast(features["n"], tf.float32), v1.placeholder(tf.float32, [])
        train_op = v1.train.GradientDescentOptimizer(rate).minimize(
            loss, v1.train.get_global_step()
        )
        hooks = [v1.train.FeedFnHook(lambda: {rate: 2.0})]
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)

    return total_of(tf.estimator.Estimator(model_fn, folder).train(numbers))


def assigned_rate(folder):
    def model_fn(features, mode):
        total = v1.get_variable("total", [], initializer=tf.zeros_initializer())
        loss = -total * tf.cast(features["n"], tf.float32)
        rate, fed = v1.Variable(1.0, False), v1.placeholder_with_default(1.0, [])
        wish = v1.train.SessionRunArgs(rate.assign(fed), {fed: 3.0})

        class Assigning(v1.train.SessionRunHook):
            def before_run(self, context):
                return wish

        optimizer, hooks = v1.train.GradientDescentOptimizer(rate), [Assigning()]
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)

    return total_of(tf.estimator.Estimator(model_fn, folder).train(numbers))


class KillingOnce(v1.train.CheckpointSaverListener):
    def __init__(self, step):
        self._step = step

    def after_save(self, session, step):
        if step == self._step and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)


def resuming_by_itself(folder):
    estimator = counting(folder)
    step = estimator.get_variable_value("global_step") if estimator.latest_checkpoint() else 0
    for _ in range(step // 4, 5):
        estimator.train(numbers, steps=4, saving_listeners=[KillingOnce(8)])
    return int(estimator.get_variable_value("global_step"))


def stopped(folder):
    class Stopping(v1.train.SessionRunHook):
        def after_run(self, context, values):
            if context.session.run(v1.train.get_global_step()) == 4:
                context.request_stop()

    return total_of(counting(folder).train(numbers, [Stopping()], None, None, [KillingOnce(4)]))


def frozen(folder):
    prefix = counting(folder).train(numbers).latest_checkpoint()
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(f"{prefix}.meta").restore(session, prefix)
        return float(session.run(v1.trainable_variables()[0]))


def diverging(folder):
    try:
        counting(folder).train(lambda: {"n": np.inf}, steps=5)
    except v1.train.NanLossDuringTrainingError:
        return "raised"


def refused(minimize):
    return lambda folder: kinds.custom(minimize)(folder).train(kinds.input_fn, steps=2)


@refused
def two_steps(loss, step):
    return tf.group(kinds.adam(loss, None), step.assign_add(2))  # two_steps


@refused
def computing_after_an_update(loss, step):
    weights = v1.trainable_variables()[-1]
    with tf.control_dependencies([kinds.adagrad(loss, step)]):
        again = tf.reduce_sum(weights.read_value() * loss)  # computing_after_an_update
    return kinds.adam(again, None)


@refused
def a_mutable_table(loss, step):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)  # a_mutable_table
    return tf.group(kinds.adam(loss, step), table.insert(step, loss))


def mirrored(folder):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    settings = tf.estimator.RunConfig(train_distribute=strategy)
    kinds.KINDS["adam"](folder, settings)


def another_model(folder):
    counting(folder).train(numbers)
    kinds.KINDS["adam"](folder).train(kinds.input_fn, steps=1)


if __name__ == "__main__":
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    for name in sys.argv[1:]:
        try:
            print(json.dumps(globals()[name](name)))
        except SystemExit as ending:
            print(ending.code)
