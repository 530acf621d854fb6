"""Whatever its features are called, an export loads, and each value reaches its own input."""

import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support.exports import export, loaded_signature
from tests.support.records import example
from trainer.schema import Column, Feature, Schema, Table
from trainer.serving import input_names

# TensorFlow can use all of these together, so no release has renamed one.
USABLE = [
    *("a_b", "hours per-week", "2nd", "_x", "%", "é", "名前", "Age", "age", "AGE", "from_"),
    *("args", "kwargs", "name", "examples", "inputs", "match", "x:0", "^a", "line\nbreak"),
]
RENAMED = {
    "class": "class_",
    "from": "from_2",
    "self": "self_",
    "None": "None_",
    "a b": "a_b_2",
    "a/b": "a_b_3",
    "$": "arg___2",
    "m²": "m_",
    "": "arg_",
}
NAMES = [*USABLE, *RENAMED]
VALUES = {name: np.array([number], np.float32) for number, name in enumerate(NAMES)}


class Echo(trainer.Model):
    """Each output has its feature's name, unless that would make it private."""

    signatures = {"two": ("class", "a b")}  # noqa: RUF012

    def forward(self, features, context):
        scale = tf.compat.v1.get_variable("w", [])
        return {name.replace("_x", "x"): value * scale for name, value in features.items()}


def assert_echoed(outputs, names=NAMES):
    found = {name: np.asarray(value).tolist() for name, value in outputs.items()}
    assert found == {name.replace("_x", "x"): VALUES[name].tolist() for name in names}


def test_names_that_tensorflow_can_use_are_kept():
    assert input_names.choose(USABLE) == {}


@pytest.mark.parametrize("is_table", [False, True])
def test_awkward_names_load_and_predict_takes_the_originals(tmp_path, messages, is_table):
    columns = tuple(Column(name=name, type="raw") for name in NAMES)
    table = Table(columns=columns, rows=1, has_header=True, missing=()) if is_table else None
    schema = Schema(features=dict.fromkeys(NAMES, Feature(dtype="float32")), table=table)
    path = export(tmp_path, Echo(), schema, {"w": np.float32(1)})
    assert all(f"takes {name!r} as {new!r}" in messages.text for name, new in RENAMED.items())
    assert json.loads(pathlib.Path(path, "assets.extra/renamed_inputs.json").read_text()) == RENAMED

    served = tf.saved_model.load(path).signatures
    inputs = {RENAMED.get(name, name): tf.constant(value) for name, value in VALUES.items()}
    assert_echoed(served["serving_default"](**inputs))
    assert_echoed(served["two"](class_=inputs["class_"], a_b_2=inputs["a_b_2"]), ["class", "a b"])
    assert_echoed(served["examples"](examples=tf.constant([example(VALUES)])))

    for signature, names in ((None, NAMES), ("two", ["class", "a b"])):
        predictor = loaded_signature(tmp_path, signature)
        assert_echoed(predictor.predict({name: VALUES[name] for name in names}), names)
