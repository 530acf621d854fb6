"""Models that tag YouTube-8M videos, and that benchmark's three metrics."""

import math

import numpy as np
import tensorflow as tf

from trainer.base import checks
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context, Model
from trainer.schema import LENGTH_SUFFIX, Schema

v1 = tf.compat.v1

TOP_CLASSES = 20


class _VideoTagger(Model):
    """Scores every class on its own, against a 0/1 vector of labels."""

    def __init__(self, *, l2_penalty: float = 1e-8) -> None:
        self._l2_penalty = checks.number(f"{type(self).__name__}.l2_penalty", l2_penalty)

    def _logits(self, features: dict[str, tf.Tensor], schema: Schema, classes: int) -> tf.Tensor:
        raise NotImplementedError

    def forward(self, features: dict[str, tf.Tensor], context: Context) -> dict[str, tf.Tensor]:
        label = context.schema.label
        if label is None or len(label.shape) != 1 or not label.shape[0]:
            raise ConfigError(
                f"{type(self).__name__} needs a 0/1 vector of labels, and the data's label is "
                f"{label}. Read the data with YouTube8MSource."
            )
        logits = self._logits(features, context.schema, label.shape[0])
        top = tf.math.top_k(logits, min(TOP_CLASSES, label.shape[0]))
        return {
            "logits": logits,
            "probabilities": tf.sigmoid(logits),
            "top_classes": top.indices,
            "top_probabilities": tf.sigmoid(top.values),
        }

    def loss(self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None) -> tf.Tensor:
        truth = tf.cast(labels, tf.float32)
        return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(truth, outputs["logits"]), 1)

    def metrics(
        self, outputs: dict[str, tf.Tensor], labels: tf.Tensor | None
    ) -> dict[str, tf.Tensor | Metric]:
        truth, logits = tf.cast(labels, tf.float32), outputs["logits"]
        counts = tf.reduce_sum(truth, 1)
        kept = min(TOP_CLASSES, logits.shape[1])
        top = tf.math.top_k(logits, tf.maximum(kept, tf.cast(tf.reduce_max(counts), tf.int32)))
        hits = tf.gather(truth, top.indices, batch_dims=1)
        within_count = tf.sequence_mask(tf.cast(counts, tf.int32), tf.shape(hits)[1], tf.float32)
        return {
            "hit_at_one": hits[:, 0],
            "perr": tf.math.divide_no_nan(tf.reduce_sum(hits * within_count, 1), counts),
            "gap": Metric(global_average_precision, top.values[:, :kept], hits[:, :kept], counts),
        }

    def _dense(self, name: str, inputs: tf.Tensor, units: int, bias: float = 0.0) -> tf.Tensor:
        weights = v1.get_variable(f"{name}/weights", [inputs.shape[-1], units])
        biases = v1.get_variable(
            f"{name}/biases", [units], initializer=v1.constant_initializer(bias)
        )
        if self._l2_penalty:
            penalty = self._l2_penalty * tf.nn.l2_loss(weights)
            v1.add_to_collection(v1.GraphKeys.REGULARIZATION_LOSSES, penalty)
        return inputs @ weights + biases

    def _inputs(self, schema: Schema, *, frames: bool) -> list[str]:
        """The names of the frame-level features, or of the video-level ones."""
        rank = 2 if frames else 1
        names = [
            name
            for name, feature in schema.features.items()
            if feature.is_sequence == frames and len(feature.shape) == rank
        ]
        if not names:
            raise ConfigError(
                f"{type(self).__name__} needs {'frame' if frames else 'video'}-level records, and "
                f"the data's features are {list(schema.features)}. Use "
                f"{'youtube8m.gin' if frames else 'youtube8m_frames.gin'} for this data."
            )
        return names

    def _video(self, features: dict[str, tf.Tensor], schema: Schema) -> tf.Tensor:
        parts = [tf.cast(features[name], tf.float32) for name in self._inputs(schema, frames=False)]
        return tf.math.l2_normalize(tf.concat(parts, 1), 1)


class VideoLogistic(_VideoTagger):
    """One logistic regression for each class, on a video's mean features."""

    def _logits(self, features: dict[str, tf.Tensor], schema: Schema, classes: int) -> tf.Tensor:
        return self._dense("logistic", self._video(features, schema), classes, _prior(classes))


class VideoMixtureOfExperts(_VideoTagger):
    """For each class, a softmax gate over `experts` logistic regressions and one that says no."""

    def __init__(self, *, experts: int = 2, l2_penalty: float = 1e-8) -> None:
        super().__init__(l2_penalty=l2_penalty)
        self._experts = checks.whole("VideoMixtureOfExperts.experts", experts)

    def _logits(self, features: dict[str, tf.Tensor], schema: Schema, classes: int) -> tf.Tensor:
        video, count = self._video(features, schema), self._experts
        gates = self._dense("gates", video, (count + 1) * classes)
        experts = self._dense("experts", video, count * classes, _prior(classes))
        gates, refusal = tf.split(tf.reshape(gates, [-1, count + 1, classes]), [count, 1], 1)
        experts = tf.reshape(experts, [-1, count, classes])
        # log p - log(1 - p): the softmax's denominator cancels, and nothing underflows.
        yes = gates + tf.math.log_sigmoid(experts)
        no = tf.concat([yes - experts, refusal], 1)
        return tf.reduce_logsumexp(yes, 1) - tf.reduce_logsumexp(no, 1)


class FrameLevelModel(_VideoTagger):
    """A bag of frames: a hidden layer on each frame, mean and max pooling, and a logistic layer."""

    def __init__(self, *, hidden_units: int = 1024, l2_penalty: float = 1e-8) -> None:
        super().__init__(l2_penalty=l2_penalty)
        self._hidden_units = checks.whole("FrameLevelModel.hidden_units", hidden_units)

    def _logits(self, features: dict[str, tf.Tensor], schema: Schema, classes: int) -> tf.Tensor:
        names = self._inputs(schema, frames=True)
        lengths = tf.reduce_min([features[name + LENGTH_SUFFIX] for name in names], 0)
        # The real frames only, so padding costs no arithmetic and cannot reach the result.
        places = tf.where(tf.sequence_mask(lengths))
        frames = tf.concat([dequantize(tf.gather_nd(features[name], places)) for name in names], 1)
        frames = tf.math.l2_normalize(frames, 1)
        hidden = tf.nn.relu(self._dense("frames", frames, self._hidden_units))
        video, videos = places[:, 0], tf.size(lengths)
        pooled = [
            tf.math.unsorted_segment_mean(hidden, video, videos),
            tf.nn.relu(tf.math.unsorted_segment_max(hidden, video, videos)),
        ]
        return self._dense("logistic", tf.concat(pooled, 1), classes, _prior(classes))


def dequantize(values: tf.Tensor) -> tf.Tensor:
    """The numbers that the data set's bytes stand for."""
    if values.dtype != tf.uint8:
        return tf.cast(values, tf.float32)
    return tf.cast(values, tf.float32) * (4 / 255) + (4 / 512 - 2)


def global_average_precision(scores: np.ndarray, hits: np.ndarray, counts: np.ndarray) -> float:
    """Average precision of all videos' top classes pooled; a label outside them is a miss."""
    positives = counts.sum(dtype=np.float64)
    if not positives:
        return math.nan
    ranks = np.flatnonzero(hits.ravel()[np.argsort(-scores.ravel(), kind="stable")]) + 1
    return float((np.arange(1, len(ranks) + 1) / ranks).sum() / positives)


def _prior(classes: int) -> float:
    """A first bias that expects about one label a video, in place of half of all classes."""
    return -math.log(classes)
