"""Jobs on keyed tables whose weights are a record of what was trained, and a model of the rules."""

import collections
import os

import gin
import numpy as np
import tensorflow as tf

import trainer
from tests.support import jobs
from trainer.sources.base import Locality

v1 = tf.compat.v1
BATCH = 16


def drifting(rows, seed=0, first=0):
    """Three ids a row. Old ones fall out of use as new ones come, and a few return much later."""
    random = np.random.default_rng([seed, first])
    ids = (first + np.arange(rows))[:, None] // 3 + random.integers(24, size=(rows, 3))
    return np.where(random.random(ids.shape) < 0.1, ids % 40, ids) * 2**33


@gin.configurable
class Drift(trainer.ArraySource):
    """In the rows' own order."""

    def __init__(self, rows=800, seed=0):
        super().__init__({"ids": drifting(rows, seed)}, np.zeros(rows, np.int64))

    def read_locality(self):
        return Locality(shuffle=False)


@gin.configurable
class Counter(trainer.Model):
    """Under the witness's SGD, `seen` and `gated` count the times that each id was trained."""

    def __init__(self, min_count=3, max_idle_steps=6):
        self._rules = {"min_count": min_count, "max_idle_steps": max_idle_steps}

    def forward(self, features, context):
        ids = features["ids"]
        seen = context.embedding("seen", ids, 1, stddev=0)
        # Two calls, which share the table and a row's count.
        halves = (ids[:, :2], ids[:, 2:])
        gated = [context.embedding("gated", each, 1, stddev=0, **self._rules) for each in halves]
        return {"total": tf.reduce_sum(seen + tf.concat(gated, 1), [1, 2])}

    def loss(self, outputs, labels):
        return -outputs["total"]


@gin.configurable
class Learner(Counter):
    """With vectors under a small network, too."""

    def forward(self, features, context):
        vectors = context.embedding("vectors", features["ids"], 4, min_count=2, max_idle_steps=9)
        hidden = tf.tanh(tf.reshape(vectors, [-1, 12]) @ v1.get_variable("first", [12, 4]))
        value = (hidden @ v1.get_variable("second", [4, 1]))[:, 0]
        return {**super().forward(features, context), "value": value}

    def loss(self, outputs, labels):
        return tf.square(outputs["value"] - tf.cast(labels, tf.float32)) - outputs["total"]


@gin.configurable
class Mixed(Counter):
    """With a table of a fixed size, and a dense variable."""

    def forward(self, features, context):
        fixed = tf.gather(v1.get_variable("fixed", [30, 4]), features["ids"][:, 0] // 2**33 % 30)
        value = tf.square(fixed @ v1.get_variable("dense", [4, 1]))[:, 0]
        return {"total": super().forward(features, context)["total"] - value}


@gin.configurable
class TwoTallies(jobs.Tally):
    """Counts each row in a fixed table and in a keyed one."""

    def forward(self, features, context):
        keyed = context.embedding("keyed", features["row"], 1, stddev=0)[:, 0]
        return {"seen": super().forward(features, context)["seen"] + keyed}


@gin.configurable
class UserTally(jobs.Tally):
    def forward(self, features, context):
        return {"seen": context.embedding("users", features["user"], 1, stddev=0)[:, 0]}


def write_part(path, rows, first):
    """It appears whole."""
    ids = drifting(rows, first=first)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (hidden := path.with_name(f".{path.name}")).open("wb") as file:
        np.savez(file, ids=ids, label=ids[:, 0] // 2**33 % 2)
    os.rename(hidden, path)
    return ids


def table(train_dir, name, step=None):
    """From a checkpoint, as anyone can read it."""
    path = f"{train_dir}/model.ckpt-{step}" if step else tf.train.latest_checkpoint(str(train_dir))
    reader = tf.train.load_checkpoint(path)
    keys, vectors = reader.get_tensor(f"{name}/keys").tolist(), reader.get_tensor(name)
    assert len(set(keys)) == len(keys)
    return dict(zip(keys, vectors, strict=True))


def counts(train_dir, name, step=None):
    return {key: float(row[0]) * 64 * BATCH for key, row in table(train_dir, name, step).items()}


def expected_counts(ids, min_count=1, max_idle_steps=None):
    """The rules, key by key. Also gives how many rows were ever added."""
    trained, counted, last, added = {}, collections.Counter(), {}, 0
    for step, batch in enumerate(np.split(ids, len(ids) // BATCH)):
        for key in np.unique(batch).tolist():
            is_read = key in trained or counted[key] + 1 >= min_count
            counted[key] += int((batch == key).any(1).sum())
            if key not in trained and counted[key] >= min_count:
                trained[key], added = 0, added + 1
            if is_read:
                trained[key] += int((batch == key).sum())
            last[key] = step
        for key in [key for key in last if step - last[key] == max_idle_steps]:
            for held in (trained, counted, last):
                held.pop(key, None)
    return trained, added


def flags(**bindings):
    settings = {"model": "@Counter()", "train_data": "@Drift()", **bindings}
    return [f"--gin_file={jobs.CONFIG.with_name('keyed.gin')}", *jobs.flags(**settings)[1:]]
