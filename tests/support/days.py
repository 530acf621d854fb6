"""A run that gets a file a day, and the commands that operate it, in this process."""

import contextlib
import hashlib
import io
import json

import gin
import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs, keyed_job
from trainer import cli, storage

v1 = tf.compat.v1
ROWS, IDS = 64, 256
STEPS = ROWS // keyed_job.BATCH


@gin.configurable
class Operated(trainer.Model):
    """A small network on the table `vectors`, and `seen`, which counts ids under the witness's SGD.

    It uses the feature `extra` once the run has it. Tables that are `keyed` are slow to build.
    """

    def __init__(self, width=4, keyed=()):
        self._width, self._keyed = width, keyed

    def forward(self, features, context):
        ids, width = features["ids"], self._width
        if "seen" in self._keyed:
            seen = context.embedding("seen", ids, 1, stddev=0)
        else:
            zeros = v1.zeros_initializer()
            seen = tf.gather(v1.get_variable("seen", [IDS, 1], initializer=zeros), ids // 2**33)
        if "vectors" in self._keyed:
            vectors = context.embedding("vectors", ids, width, min_count=2, max_idle_steps=6)
        else:
            vectors = tf.gather(v1.get_variable("vectors", [IDS, width]), ids // 2**33 % IDS)
        hidden = tf.reduce_mean(vectors, 1) @ v1.get_variable("first", [width, 4])
        if "extra" in features:
            hidden += tf.gather(v1.get_variable("extra", [5, 4]), features["extra"])
        value = (tf.tanh(hidden) @ v1.get_variable("second", [4, 1]))[:, 0]
        return {"total": tf.reduce_sum(seen, [1, 2]), "value": value}

    def loss(self, outputs, labels):
        # The logarithm is NaN for a label below 0.
        target = tf.math.log(1e-3 + tf.cast(labels, tf.float32))
        return tf.square(outputs["value"] - target) - outputs["total"]

    def metrics(self, outputs, labels):
        return {"labels": tf.cast(labels, tf.float32)}


def ids(day, rows=ROWS):
    return keyed_job.drifting(rows, first=rows * day)


def write(folder, day, rows=ROWS, is_bad=False, label=None):
    """A bad day's labels are all 1, and any other's about half. Days from 4 on have `extra`."""
    own = ids(day, rows)
    labels = np.ones(rows, np.int64) if is_bad else own[:, 0] // 2**33 % 2
    extra = {"extra": own[:, 1] // 2**33 % 5} if day >= 4 else {}
    folder.mkdir(parents=True, exist_ok=True)
    labels = labels if label is None else np.full(rows, label)
    np.savez(folder / f"{day}.npz", ids=own, label=labels.astype(np.float32), **extra)


class Run:
    """Its files are in `data`, and its directory is `train_dir`."""

    def __init__(self, folder, parts="file", keyed=(), **settings):
        self.data, self.train_dir = folder / "data", folder / "run"
        self._parts, self._keyed, self._settings = parts, keyed, settings

    def train(self, *new_days, features=("ids",), width=4, exclude=(), **settings):
        for day in new_days:
            write(self.data, day)
        source = trainer.NpzSource(self.data, parts=self._parts, features=features, exclude=exclude)
        optimizer = {"seen": trainer.SGD(1 / 64), "": trainer.Adam()}
        job = {"model": Operated(width, self._keyed), "train_data": source, "optimizer": optimizer}
        return jobs.train(self.train_dir, **job | self._settings | settings)

    def command(self, *arguments, code=0):
        """What it printed, or with another `code` its error."""
        return command(*arguments, f"--train_dir={self.train_dir}", code=code)

    def history(self):
        return json.loads(self.command("history", "--json"))

    def weights(self):
        return jobs.weights(self.train_dir)

    def contents(self):
        """Each file's digest, but for the locks and heartbeats."""
        files = (p for p in self.train_dir.rglob("*") if p.is_file() and "tasks" not in p.parts)
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def flags(**bindings):
    """For the same job as a command, in the folder that has `data`."""
    source = {"train_data": "@NpzSource()", "NpzSource__files": "data", "NpzSource__parts": "file"}
    job = jobs.flags(**{"model": "@Operated()", "eval_data": None, **source, **bindings})
    return [*job, "--gin_bindings=import tests.support.days"]


def command(*arguments, code=0):
    printed, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(errors):
        found = cli.run([str(argument) for argument in arguments])
    assert found == code, errors.getvalue()
    return errors.getvalue() if code else printed.getvalue()


class Died(BaseException):
    """Stands for a kill."""


@contextlib.contextmanager
def dying_at(count):
    """Lets so many changes to a run's files through, and no later one. Gives how many it saw."""
    seen = []

    def guarded(change):
        def run(path, *arguments, **options):
            if "/run/" in path and "/tasks" not in path and ".clock-" not in path:
                seen.append(path)
                if len(seen) > count:
                    raise Died
            return change(path, *arguments, **options)

        return run

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Died):
        for name in ("write_bytes", "rename", "copy", "remove"):
            patch.setattr(storage, name, guarded(getattr(storage, name)))
        yield seen
