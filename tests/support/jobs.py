"""A job whose weights are a record of what was trained, written as a user's module would be."""

import os
import threading
import time
from pathlib import Path

import gin
import numpy as np
import tensorflow as tf

import trainer

v1 = tf.compat.v1
# These say only whether a run could write deltas.
UNCOMPARED = {"trainer/kinship", "trainer/tensors"}
CONFIG = Path(__file__).with_name("witness.gin")


@gin.configurable
class Rows(trainer.Source):
    """Numbered rows, each of which takes `secs` to read."""

    def __init__(self, count=256, secs=0.0, bad_row=None):
        random = np.random.default_rng(0)
        self.x = random.normal(size=(count, 4)).astype(np.float32)
        self.y = self.x @ np.array([1, -2, 3, 0.5], np.float32) + np.arange(count) % 3
        self._secs, self._bad_row = secs, bad_row

    def __len__(self):
        return len(self.x)

    def read(self, indices):
        if self._bad_row is not None and self._bad_row in indices:
            raise ValueError("the sensor was off")
        time.sleep(self._secs * len(indices))
        return {"x": self.x[indices], "row": indices}, self.y[indices].astype(np.float32)


@gin.configurable
class WeightedRows(Rows):
    """With a second label, and weights that are powers of two."""

    def read(self, indices):
        features, y = super().read(indices)
        return features, {"y": y, "is_odd": (indices % 2).astype("f")}, row_weights(indices)


def row_weights(rows):
    return 2.0 ** (rows % 3 - 1)


@gin.configurable
class Witness(trainer.Model):
    """A small network with an embedding, and the table `seen`.

    Each row's loss falls by its entry of `seen`, so plain SGD adds rate / batch to that entry each
    time the row's gradient is applied.
    """

    def __init__(self, rows=256, dropout=0.0, width=8, nan_from=None):
        self._rows, self._dropout, self._width, self._nan_from = rows, dropout, width, nan_from

    def forward(self, features, context):
        seen = v1.get_variable("seen", [self._rows], initializer=v1.zeros_initializer())
        table = v1.get_variable("table", [30, self._width])
        hidden = features["x"] @ v1.get_variable("first", [4, self._width])
        hidden = tf.tanh(hidden + tf.nn.embedding_lookup(table, features["row"] % 30))
        if context.training and self._dropout:
            noise = tf.random.stateless_uniform(tf.shape(hidden), context.seed("dropout"))
            hidden *= tf.cast(noise >= self._dropout, tf.float32)
        value = (hidden @ v1.get_variable("second", [self._width, 1]))[:, 0]
        if self._nan_from is not None:
            value *= tf.where(context.step >= self._nan_from, np.nan, 1.0)
        return {"value": value, "seen": tf.gather(seen, features["row"])}

    def loss(self, outputs, labels):
        losses = tf.square(outputs["value"] - _first(labels)) - outputs["seen"]
        if isinstance(labels, dict):
            losses += tf.nn.sigmoid_cross_entropy_with_logits(labels["is_odd"], outputs["value"])
        return losses

    def metrics(self, outputs, labels):
        return {"mae": tf.abs(outputs["value"] - _first(labels))}


def _first(labels):
    return labels["y"] if isinstance(labels, dict) else labels


@gin.configurable
class Jittery(Witness):
    """It draws a constant each time that it is built."""

    def loss(self, outputs, labels):
        return super().loss(outputs, labels) + np.random.default_rng().random()


@gin.configurable
class Tally(trainer.Model):
    """Only the table `seen`, for any source that has the feature `row`."""

    def forward(self, features, context):
        seen = v1.get_variable("seen", [256], initializer=v1.zeros_initializer())
        return {"seen": tf.gather(seen, tf.cast(features["row"], tf.int64))}

    def loss(self, outputs, labels):
        return -outputs["seen"]


@gin.configurable
class Laden(Witness):
    """With a moving mean, and a further table of `megabytes`.

    Every `period`-th step and each evaluation take `secs`, and meanwhile leave a file in `folder`.
    """

    def __init__(self, megabytes=0, period=56, secs=0, folder=None):
        super().__init__()
        self._big_rows, self._period = max(megabytes * 10**6 // 32, 10), period
        self._secs, self._folder = secs, folder

    def forward(self, features, context):
        big = v1.get_variable("big", [self._big_rows, 8], initializer=v1.zeros_initializer())
        x = features["x"] + tf.gather(big, features["row"] * 104_729 % self._big_rows)[:, :4]
        mean = v1.get_variable("mean", [4], initializer=v1.zeros_initializer(), trainable=False)
        if context.training:
            moved = mean.assign_sub(0.5 * (mean - tf.reduce_mean(features["x"], 0)))
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, moved)
        if context.training and self._secs:
            x += tf.ensure_shape(tf.numpy_function(self._step, [context.step], tf.float32), [])
        return super().forward({**features, "x": x}, context)

    def metrics(self, outputs, labels):
        slow = trainer.Metric(lambda _: self._dawdle("evaluation"), outputs["value"])
        return {**super().metrics(outputs, labels), "slow": slow}

    def _step(self, step):
        return self._dawdle("step") if step % self._period == self._period // 2 else np.float32(0)

    def _dawdle(self, what):
        if self._secs:
            (mark := Path(self._folder, f"long {what}")).touch()
            time.sleep(self._secs)
            mark.unlink(missing_ok=True)
        return np.float32(0)


@gin.configurable
class SignedMean(trainer.Optimizer):
    """Follows the mean of the gradient's signs. On a gradient of 0 it gives NaN."""

    def slots(self):
        return {"total": 0.5}

    def update(self, weights, gradient, slots, rate, step):
        total = slots["total"] + gradient / tf.abs(gradient)
        return weights - rate * total / tf.cast(step + 1, total.dtype), {"total": total}


@gin.configurable
class Diary(trainer.Hook):
    """Appends the time, the process and the step to a file.

    Then it waits for as long as the step is past the number in the file `limit`.
    """

    def __init__(self, path, limit, every_steps=5):
        self._path, self._limit, self.every_steps = path, Path(limit), every_steps

    def after_step(self, report):
        with open(self._path, "a") as file:
            file.write(f"{time.monotonic()} {os.getpid()} {report.step}\n")
        while report.step >= int(self._limit.read_text() or 0):
            time.sleep(0.01)


@gin.configurable
class At(trainer.Hook):
    """From `step` on, on the master or off it: "stop", "raise", or "wait" while `path` exists."""

    def __init__(self, step, action, on_master=True, path=None):
        self._step, self._action, self._on_master, self._path = step, action, on_master, path

    def after_step(self, report):
        if report.step < self._step or report.is_master != self._on_master:
            return
        if self._action == "raise":
            raise RuntimeError("the hook broke")
        if self._action == "stop":
            report.request_stop()
        while self._action == "wait" and os.path.exists(self._path):
            time.sleep(0.01)


@gin.configurable
class AwaitWrite(trainer.Hook):
    """Lets each checkpoint or delta be written before the next falls due."""

    def after_step(self, report):
        for thread in threading.enumerate():
            if thread.name == "checkpoint":
                thread.join(120)


@gin.configurable
class Stuck(v1.train.SessionRunHook):
    """Keeps a worker from its first step, for which everything is ready."""

    def before_run(self, context):
        threading.Event().wait()


@gin.configurable
class Building(v1.train.SessionRunHook):
    """Leaves a `mark` once its task has built a graph, and holds it there while `path` exists."""

    def __init__(self, mark, path=""):
        self._mark, self._path = Path(mark), path

    def begin(self):
        self._mark.touch()
        while os.path.exists(self._path):
            time.sleep(0.01)


def flags(**bindings):
    """The witness job's flags. `Rows__secs=1` binds Rows.secs, and a bare name is Trainer's."""
    names = (n.replace("__", ".") if "__" in n else f"Trainer.{n}" for n in bindings)
    pairs = zip(names, bindings.values(), strict=True)
    return [f"--gin_file={CONFIG}", *(f"--gin.{name}={value}" for name, value in pairs)]


def held(step, master, others):
    """Flags that keep the master and the other workers at `step` while these paths exist."""
    hooks = "[@master/At(), @others/At()]"
    paths = [f"--gin.master/At.path={master}", f"--gin.others/At.path={others}"]
    waiting = flags(hooks=hooks, At__step=step, At__action="wait")
    return [*waiting[1:], *paths, "--gin.others/At.on_master=False"]


def train(folder, **settings):
    """The witness job, in this process."""
    defaults = {"model": Witness(), "train_data": Rows(), "optimizer": trainer.SGD(1 / 64)}
    settings = {**defaults, "batch_size": 16, "export": False, **settings}
    return trainer.Trainer(None, trainer.TaskSpec("worker", 0), folder, **settings).run()


def weights(train_dir, step=None):
    path = f"{train_dir}/model.ckpt-{step}" if step else tf.train.latest_checkpoint(str(train_dir))
    reader = tf.train.load_checkpoint(path)
    names = reader.get_variable_to_shape_map().keys() - UNCOMPARED
    return {name: reader.get_tensor(name) for name in names}


def times_seen(train_dir, batch_size=16):
    """How often each row's gradient was applied. Powers of two keep this exact."""
    return weights(train_dir)["seen"] * 64 * batch_size


def assert_same_weights(found, expected, tolerance=0):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)
