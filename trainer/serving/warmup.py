"""Made-up requests, and the file from which TensorFlow Serving replays them as it loads a model."""

import os
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

from trainer import storage
from trainer.schema import LENGTH_SUFFIX, Feature, Schema, without_lengths
from trainer.sources.records import examples

# A signature's inputs, by name.
Request: TypeAlias = Mapping[str, np.ndarray]

_FILE = os.path.join("assets.extra", "tf_serving_warmup_requests")


def blank_row(schema: Schema) -> dict[str, np.ndarray]:
    """One row of raw features: zeros and empty texts, with one step in each sequence."""
    features = schema.raw_features()
    row = {name: examples.absent(feature) for name, feature in features.items()}
    for name, feature in features.items():
        if feature.is_sequence:
            row[name] = row[name][None]
            if not schema.table and name + LENGTH_SUFFIX in row:
                row[name + LENGTH_SUFFIX] += 1
    return row


def blank_example(schema: Schema) -> np.ndarray:
    """The same row, serialized. With no sequence in it, a SequenceExample is an Example."""
    features, record = schema.raw_features(), tf.train.SequenceExample()
    for name, feature in (features if schema.table else without_lengths(features)).items():
        if feature.is_sequence:
            _fill(record.feature_lists.feature_list[name].feature.add(), feature)
        else:
            _fill(record.context.feature[name], feature)
    return np.array(record.SerializeToString(deterministic=True), object)


def _fill(stored: tf.train.Feature, feature: Feature) -> None:
    blank, dtype = examples.absent(feature), examples.stored_type(feature)
    if examples.is_packed(feature):
        stored.bytes_list.value.append(blank.tobytes())
    elif dtype == tf.string:
        stored.bytes_list.value.extend(blank.flat)
    else:
        values = stored.float_list if dtype.is_floating else stored.int64_list
        values.value.extend([0] * blank.size)


def write(export: str, requests: Mapping[str, Request]) -> None:
    """Writes a request for each of these signatures. A server refuses a model if one fails."""
    if not requests:
        return
    path = os.path.join(export, _FILE)
    storage.makedirs(os.path.dirname(path))
    with tf.io.TFRecordWriter(path) as file:
        for signature, request in requests.items():
            file.write(_prediction_log(signature, request))


def _prediction_log(signature: str, request: Request) -> bytes:
    """A `tensorflow.serving.PredictionLog`, whose classes TensorFlow does not include."""
    # PredictRequest.model_spec.signature_name, and then each entry of PredictRequest.inputs.
    fields = [length_delimited(1, length_delimited(3, signature.encode()))]
    for name, value in request.items():
        tensor = tf.make_tensor_proto(value).SerializeToString()
        fields.append(
            length_delimited(2, length_delimited(1, name.encode()) + length_delimited(2, tensor))
        )
    # PredictionLog.predict_log.request
    return length_delimited(6, length_delimited(1, b"".join(fields)))


def length_delimited(number: int, value: bytes) -> bytes:
    """A protocol buffer's field of text, a message or packed numbers, by way of a BytesValue's."""
    encoded = BytesValue(value=value).SerializeToString()
    return bytes([number << 3 | 2]) + encoded[1:] if value else b""
