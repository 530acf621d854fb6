"""Models, sources and a hook for the trainer's side, written as a user would and bound from gin."""

import json
import os
import time
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf

import trainer
from benchmarks import data

get_variable = tf.compat.v1.get_variable


def dense_logits(values: tf.Tensor, widths: tuple[int, ...]) -> tf.Tensor:
    for index, width in enumerate(widths):
        kernel = get_variable(f"dense{index}/kernel", [values.shape[-1], width])
        bias = get_variable(f"dense{index}/bias", [width], initializer=tf.zeros_initializer())
        values = tf.nn.bias_add((tf.nn.relu(values) if index else values) @ kernel, bias)
    return values


@gin.configurable
class ClickModel(trainer.Model):
    """A table and a lookup for each of 26 columns, under a small MLP."""

    def __init__(self, rows: int = data.TABLE_ROWS) -> None:
        self._rows = rows

    def forward(self, features: dict[str, tf.Tensor], context: trainer.Context) -> dict[str, Any]:
        initializer = tf.compat.v1.random_normal_initializer(stddev=0.05)
        vectors = []
        for name in data.COLUMNS:
            table = get_variable(name, [self._rows, data.TABLE_WIDTH], initializer=initializer)
            vectors.append(tf.nn.embedding_lookup(table, features[name]))
        return {"logits": dense_logits(tf.concat(vectors, axis=1), (*data.CLICK_HIDDEN, 1))[:, 0]}

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor) -> tf.Tensor:
        labels = tf.cast(labels, tf.float32)
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, outputs["logits"])

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: tf.Tensor
    ) -> dict[str, trainer.Metric]:
        return {"auc": trainer.Metric.auc(labels, outputs["logits"])}


@gin.configurable
class KeyedClickModel(ClickModel):
    def forward(self, features: dict[str, tf.Tensor], context: trainer.Context) -> dict[str, Any]:
        vectors = [context.embedding(n, features[n], data.TABLE_WIDTH) for n in data.COLUMNS]
        return {"logits": dense_logits(tf.concat(vectors, axis=1), (*data.CLICK_HIDDEN, 1))[:, 0]}


@gin.configurable
class OneTable(ClickModel):
    def __init__(self, shape: list[int]) -> None:
        self._shape = shape

    def forward(self, features: dict[str, tf.Tensor], context: trainer.Context) -> dict[str, Any]:
        vectors = tf.nn.embedding_lookup(get_variable("table", self._shape), features["id"])
        return {"logits": dense_logits(vectors, (1,))[:, 0]}


@gin.configurable
def random_ids(limit: int) -> trainer.Source:
    ids = np.random.default_rng(0).integers(limit, size=100_000)
    return trainer.ArraySource({"id": ids}, ids % 2)


@gin.configurable
class ImageModel(trainer.Model):
    def forward(self, features: dict[str, tf.Tensor], context: trainer.Context) -> dict[str, Any]:
        (images,) = features.values()
        pixels = tf.cast(tf.reshape(images, [-1, data.MLP_WIDTHS[0]]), tf.float32) / 255
        return {"logits": dense_logits(pixels, data.MLP_WIDTHS[1:])}

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor) -> tf.Tensor:
        labels = tf.cast(labels, tf.int32)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, outputs["logits"])


@gin.configurable
class WaitingModel(trainer.Model):
    """Another model's variables and traffic, with a timed wait between its pull and its push.

    Each process notes when its waits end in a file of its own in `folder`.
    """

    def __init__(self, model: trainer.Model, seconds: float, folder: str) -> None:
        self._model, self._seconds, self._folder = model, seconds, folder

    def forward(self, features: dict[str, tf.Tensor], context: trainer.Context) -> dict[str, Any]:
        logits = self._model.forward(features, context)["logits"]
        if context.training:
            zero = tf.numpy_function(self._wait, [tf.stop_gradient(logits)], tf.float32)
            logits += tf.ensure_shape(zero, [])
        return {"logits": logits}

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor) -> tf.Tensor:
        return self._model.loss(outputs, labels)

    def _wait(self, logits: np.ndarray) -> np.float32:
        time.sleep(self._seconds)
        with Path(self._folder, f"{os.getpid()}.waits").open("a") as file:
            print(time.monotonic(), file=file)
        return np.float32(0)


@gin.configurable
class StopAtScore(trainer.Hook):
    def __init__(self, metric: str, score: float) -> None:
        self._metric, self._score = metric, score

    def after_evaluation(self, report: trainer.Report) -> None:
        if report.metrics[self._metric] >= self._score:
            report.request_stop()


@gin.configurable
def click_source(folder: str, kind: str, decode_report: str) -> trainer.Source:
    """The embedding workload's rows, from "memory", "csv", "parquet" or "tfrecord", or "test"."""
    if kind in ("memory", "test"):
        ids, labels = data.clicks(folder, "test" if kind == "test" else "train")
        return trainer.ArraySource(dict(zip(data.COLUMNS, ids.T, strict=True)), labels)
    files = f"{folder}/*.{kind}"
    report = Path(decode_report)
    if kind == "tfrecord":
        return _timed(trainer.TFRecordSource, report)(files, label="label")
    types = dict.fromkeys(data.COLUMNS, "id")
    return _timed(trainer.TableSource, report)(files, label="label", types=types)


def _timed(kind: type, report: Path) -> type:
    """A source that records how long it takes to scan and decode its files."""
    durations: list[float] = []

    def timed(method: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start, earlier = time.monotonic(), len(durations)
            answer = method(*arguments, **keywords)
            # One may call the other, whose time is then in its own.
            durations[earlier:] = [time.monotonic() - start]
            report.write_text(json.dumps({"decode_seconds": sum(durations)}))
            return answer

        return call

    return type(
        kind.__name__, (kind,), {n: timed(getattr(kind, n)) for n in ("infer_schema", "_open_rows")}
    )
