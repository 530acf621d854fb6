"""An export meets the rules in TensorFlow Serving's source for its calls, warm-up and versions."""

import os

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tensorflow.core.framework.tensor_pb2 import TensorProto

import trainer
from tests.support.exports import export
from tests.support.records import example
from trainer import storage
from trainer.schema import Column, Feature, Label, Schema, Table
from trainer.serving import versions
from trainer.storage import gfile

v1 = tf.compat.v1
FLOAT, INTEGER = Feature(dtype="float32"), Feature(dtype="int64")
WEIGHTS = {"w": np.float32(2)}
# The fields of tensorflow_serving/apis that a warm-up uses: their numbers and their types.
MESSAGES = {
    "ModelSpec": {"signature_name": (3, "TYPE_STRING")},
    "Input": {"key": (1, "TYPE_STRING"), "value": (2, "TYPE_BYTES")},
    "PredictRequest": {"model_spec": (1, "ModelSpec"), "inputs": (2, "Input")},
    "PredictLog": {"request": (1, "PredictRequest")},
    "PredictionLog": {"predict_log": (6, "PredictLog")},
}


def prediction_log_class():
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label = "LABEL_REPEATED" if field == "inputs" else "LABEL_OPTIONAL"
            typed = {"type_name": kind} if kind in MESSAGES else {"type": kind}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("PredictionLog"))


class Served:
    """An export in a session, as a model server holds it."""

    def __init__(self, path):
        self._path, self._session = path, v1.Session(graph=tf.Graph())
        with self._session.graph.as_default():
            self.signatures = v1.saved_model.load(self._session, ["serve"], path).signature_def

    def call(self, name, /, **inputs):
        signature = self.signatures[name]
        assert inputs.keys() == signature.inputs.keys()
        feed = {signature.inputs[key].name: value for key, value in inputs.items()}
        return self._session.run({key: info.name for key, info in signature.outputs.items()}, feed)

    def warm_up(self):
        """Replays the warm-up as a server that batches would. Gives the signatures in it."""
        path, names = f"{self._path}/assets.extra/tf_serving_warmup_requests", set()
        for record in v1.io.tf_record_iterator(path) if os.path.exists(path) else ():
            request = prediction_log_class().FromString(record).predict_log.request
            tensors = {each.key: TensorProto.FromString(each.value) for each in request.inputs}
            name = request.model_spec.signature_name
            assert {key: tensor.dtype for key, tensor in tensors.items()} == {
                key: info.dtype for key, info in self.signatures[name].inputs.items()
            }
            outputs = self.call(name, **{k: tf.make_ndarray(t) for k, t in tensors.items()})
            assert {np.shape(value)[:1] for value in outputs.values()} == {(1,)}
            names.add(name)
        return names


class Computed(trainer.Model):
    def __init__(self, outputs, signatures=None):
        self._outputs, self.signatures = outputs, signatures

    def forward(self, features, context):
        return self._outputs(features["x"] * v1.get_variable("w", []))


def serve(folder, outputs, signatures=None, **labels):
    schema = Schema(features={"x": FLOAT}, **labels)
    return Served(export(folder, Computed(outputs, signatures), schema, WEIGHTS))


def test_each_label_gets_the_classify_or_regress_signature_that_fits_it(tmp_path):
    labels = {
        "clicked": Label(feature=INTEGER, classes=("no", "yes")),
        "_kind": Label(feature=INTEGER),
        "price": Label(feature=FLOAT),
        "tags": Label(feature=Feature(dtype="int64", shape=(3,))),
    }

    def outputs(x):
        three = tf.stack([x, -x, 0 * x], 1)
        price = {"price/prediction": tf.cast(x, tf.float64), "price/spread": x * x}
        return {"clicked/logits": x, "_kind/logits": three, "tags/logits": three, **price}

    served = serve(tmp_path, outputs, labels=labels)
    methods = {name: each.method_name for name, each in served.signatures.items() if "/" in name}
    assert methods == {
        "clicked/classification": "tensorflow/serving/classify",
        "_kind/classification": "tensorflow/serving/classify",
        "price/regression": "tensorflow/serving/regress",
    }
    records = [example({"x": 0.5}), example({"x": -1.0})]
    kind, clicked, price = (served.call(name, inputs=records) for name in sorted(methods))
    assert clicked.keys() == kind.keys() == {"classes", "scores"} and price.keys() == {"outputs"}
    assert clicked["classes"].tolist() == [[b"no", b"yes"]] * 2
    assert kind["classes"].tolist() == [[b"0", b"1", b"2"]] * 2
    np.testing.assert_allclose(clicked["scores"], scipy.special.expit([[-1, 1], [2, -2]]), 1e-6)
    np.testing.assert_allclose(
        kind["scores"], scipy.special.softmax([[1, -1, 0], [-2, 2, 0]], 1), 1e-6
    )
    assert price["outputs"].tolist() == [1, -2]
    assert clicked["scores"].dtype == price["outputs"].dtype == np.float32
    assert served.warm_up() == {"serving_default", "examples", *methods}


@pytest.mark.parametrize(("names", "regresses"), [(["y"], True), (["y", "z"], False)])
def test_regress_needs_no_guess_at_which_output_is_meant(tmp_path, names, regresses):
    served = serve(tmp_path, lambda x: dict.fromkeys(names, x[:, None]), label=FLOAT)
    assert ("regression" in served.signatures) == regresses


def test_an_output_with_its_labels_name_is_its_prediction(tmp_path):
    served = serve(
        tmp_path, lambda x: {"price": x, "z": -x}, labels={"price": Label(feature=FLOAT)}
    )
    assert served.call("price/regression", inputs=[example({"x": 1.0})]) == {"outputs": [2]}


def test_a_models_own_signature_keeps_its_name(tmp_path):
    served = serve(tmp_path, lambda x: {"y": x}, {"regression": ["y"]}, label=FLOAT)
    assert served.call("regression", x=[1.0])["y"].tolist() == [2]


def test_outputs_with_no_entry_for_each_row_are_served_only_by_name(tmp_path, messages):
    def outputs(x):
        return {
            "y": x,
            "shapeless": v1.placeholder_with_default(x, None),
            "mean": tf.reduce_mean(x),
            "doubled": tf.concat([x, x], 0),
            "distinct": tf.unique(x).y,
            "constant": tf.constant([1.0, 2.0]),
        }

    served = serve(tmp_path, outputs, {"fixed": ["constant"], "both": ["y", "mean"]})
    for name in ("serving_default", "examples"):
        assert served.signatures[name].outputs.keys() == {"y", "shapeless"}
    assert "no entry for each row: distinct, doubled." in messages.text
    assert served.call("fixed")["constant"].tolist() == [1, 2]
    assert served.call("both", x=[1.0, 2.0])["mean"] == 3
    assert served.warm_up() == {"serving_default", "examples"}


def test_a_model_that_refuses_made_up_rows_gets_no_warm_up_that_would_fail(tmp_path):
    def outputs(x):
        with tf.control_dependencies([tf.debugging.assert_positive(x)]):
            return {"y": tf.identity(x), "mean": tf.reduce_mean(x)}

    served = serve(tmp_path, outputs)
    assert served.warm_up() == set()
    assert served.call("serving_default", x=[1.0]) == {"y": [2]}


COLUMNS = (
    Column(name="age", type="number", boundaries=(35,)),
    Column(name="class", type="category", vocabulary=("a",)),
    Column(name="tags", type="list", vocabulary=("a", "b")),
    Column(name="place", type="vector", size=2),
    Column(name="item", type="id", limit=3),
)
TABLE = Schema(
    features={name: each for column in COLUMNS for name, each in column.features().items()},
    table=Table(columns=COLUMNS, rows=2, has_header=True, missing=()),
)
RECORDS = Schema(
    features={
        "text": Feature(dtype="string"),
        "flag": Feature(dtype="bool"),
        "image": Feature(dtype="uint8", shape=(2, 2)),
        "frames": Feature(dtype="float32", shape=(None, 3)),
        "frames_length": Feature(dtype="int32"),
    }
)


@pytest.mark.parametrize("schema", [TABLE, RECORDS], ids=["table", "records"])
def test_every_kind_of_feature_is_warmed_up(tmp_path, schema):
    class Echo(trainer.Model):
        def forward(self, features, context):
            count = v1.get_variable("count", [], trainable=False)
            ones = tf.ones(tf.shape(next(iter(features.values())))[:1])
            scale = tf.cond(count >= 0, lambda: 1 * v1.get_variable("w", []), lambda: 1.0)
            return {**features, "y": ones * scale}

    served = Served(export(tmp_path, Echo(), schema, {**WEIGHTS, "count": np.float32(1)}))
    assert served.warm_up() == {"serving_default", "examples"}


FILES = ["assets.extra/schema.json", "saved_model.pb", "variables/a", "variables/b"]


def write_version(root):
    with versions.new_version(f"file://{root}") as (draft, _):
        for name in FILES:
            storage.write_text(f"{draft}/{name}", name)
        return listing(root)


def listing(root):
    """What a server sees: the files of each numbered folder."""
    return [
        sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
        for folder in sorted(root.glob("[0-9]*"))
    ]


def test_a_version_on_a_store_is_hidden_while_it_is_written(tmp_path):
    assert write_version(tmp_path) == []
    assert listing(tmp_path) == [FILES] and len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize("moves", range(len(FILES)))
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_move_in_a_bucket_that_is_cut_short_leaves_no_broken_version(
    tmp_path, monkeypatch, moves, is_killed
):
    monkeypatch.setattr(gfile, "_RENAMES_FOLDERS", ())
    rename, done = tf.io.gfile.rename, []

    def rename_a_few(source, target, overwrite):
        assert all("saved_model.pb" not in files for files in listing(tmp_path))
        if len(done) == moves:
            raise KeyboardInterrupt
        done.append(rename(source, target, overwrite))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tf.io.gfile, "rename", rename_a_few)
        if is_killed:
            patch.setattr(storage, "remove", lambda path: None)
        write_version(tmp_path)
    assert len(listing(tmp_path)) == is_killed
    write_version(tmp_path)
    assert listing(tmp_path) == [FILES] * (1 + is_killed)
    assert len(os.listdir(tmp_path)) == 1 + is_killed


def test_a_draft_is_removed_only_once_it_is_old(tmp_path):
    for name in (".draft-1-new", ".draft-2-old", ".draft-0ld"):
        (tmp_path / name).mkdir()
    for name in (".draft-2-old", ".draft-0ld"):
        os.utime(tmp_path / name, (1, 1))
    write_version(tmp_path)
    assert [path.name for path in tmp_path.glob(".*")] == [".draft-1-new"]
