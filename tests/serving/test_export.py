import json
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import trainer
from tests.support import jobs
from tests.support.exports import export
from tests.support.records import example
from trainer.schema import Column, Feature, Schema, Table

v1 = tf.compat.v1
RNG = np.random.default_rng(0)
W = RNG.normal(size=(3, 2)).astype(np.float32)
X = RNG.normal(size=(5, 3)).astype(np.float32)
SCHEMA = Schema(
    features={"hours per-week/é": Feature(dtype="float32", shape=(3,))},
    label=Feature(dtype="int64"),
    classes=("no", "yes"),
)


class Linear(trainer.Model):
    def forward(self, features, context):
        assert not context.training
        (x,) = features.values()
        return {"logits": x @ v1.get_variable("w", initializer=np.ones((3, 2))), "_private": x}


def call(path, signature="serving_default", /, **inputs):
    loaded = tf.saved_model.load(path)
    outputs = loaded.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
    return {name: value.numpy() for name, value in outputs.items()}


@pytest.mark.slow
def test_an_export_loads_where_this_package_is_absent(tmp_path):
    path = export(tmp_path, Linear(), SCHEMA, {"w": W, "w/Adam": W * 9})
    script = (
        "import json, sys; sys.modules['trainer'] = None; import tensorflow as tf\n"
        "model = tf.saved_model.load(sys.argv[1])\n"
        "x = {'hours per-week/é': tf.constant(json.loads(sys.argv[2]))}\n"
        "out = model.signatures['serving_default'](**x)\n"
        "print(json.dumps(out['probabilities'].numpy().tolist()))"
    )
    command = [sys.executable, "-c", script, path, json.dumps(X.tolist())]
    printed = subprocess.run(command, capture_output=True, check=True, timeout=300).stdout
    np.testing.assert_allclose(json.loads(printed), scipy.special.softmax(X @ W, 1), rtol=1e-5)
    saved = tf.train.list_variables(f"{path}/variables/variables")
    assert saved == [("global_step", []), ("w", [3, 2])]
    trained = tf.saved_model.load(path).signatures["serving_default"].trainable_variables
    assert [variable.name for variable in trained] == ["w:0"]


def test_both_signatures_give_class_names_and_probabilities(tmp_path):
    path = export(tmp_path, Linear(), SCHEMA, {"w": W})
    raw = call(path, **{"hours per-week/é": X})
    parsed = call(path, "examples", examples=[example({"hours per-week/é": x}) for x in X])
    assert set(raw) == {"logits", "probabilities", "class"}
    assert list(raw["class"]) == [(b"no", b"yes")[i] for i in (X @ W).argmax(1)]
    for name in raw:
        np.testing.assert_array_equal(raw[name], parsed[name])


def test_one_logit_is_a_binary_classifier(tmp_path):
    class Binary(trainer.Model):
        def forward(self, features, context):
            return {"logits": features["x"] * v1.get_variable("w", [])}

    schema = Schema(features={"x": Feature(dtype="float32")}, label=Feature(dtype="int32"))
    out = call(export(tmp_path, Binary(), schema, {"w": np.float32(2)}), x=[-1.0, 1.0])
    np.testing.assert_allclose(out["probabilities"][:, 1], scipy.special.expit([-2, 2]), rtol=1e-6)
    assert list(out["class"]) == [0, 1]


def test_a_large_table_is_copied_in_slices(tmp_path, monkeypatch):
    class Lookup(trainer.Model):
        def forward(self, features, context):
            rows = tf.gather(v1.get_variable("table", [1001, 4]), features["ids"])
            mask = tf.sequence_mask(features["ids_length"], tf.shape(rows)[1], tf.float32)
            count = v1.get_variable("count", [], tf.int64, trainable=False)
            return {"sum": tf.reduce_sum(rows * mask[..., None], 1) + tf.cast(count, tf.float32)}

    monkeypatch.setattr("trainer.checkpoints.bundle.SLICE_BYTES", 1600)
    table = RNG.normal(size=(1001, 4)).astype(np.float32)
    features = {"ids": Feature(dtype="int32", shape=(None,)), "ids_length": Feature(dtype="int32")}
    weights = {"table": table, "count": np.int64(3)}
    path = export(tmp_path, Lookup(), Schema(features=features), weights)
    np.testing.assert_array_equal(
        tf.train.load_variable(f"{path}/variables/variables", "table"), table
    )
    assert len(os.listdir(f"{path}/variables")) == 1 + 11  # the index, and the slices
    records = [example({"ids": [1000, 99]}), example({}, {"ids": [100, 5, 0]}), example({})]
    expected = [table[[1000, 99]].sum(0), table[[100, 5, 0]].sum(0), np.zeros(4)]
    out = call(path, "examples", examples=records)["sum"]
    np.testing.assert_allclose(out, np.array(expected) + 3, rtol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"ids.* is no int32"):
        call(path, "examples", examples=[example({"ids": [2**32 + 7]})])


def test_a_key_absent_from_an_example_is_a_missing_cell(tmp_path):
    class Echo(trainer.Model):
        def forward(self, features, context):
            return {**features, "w": features["age"] * v1.get_variable("w", [])}

    columns = (
        Column(name="age", type="number", mean=30, scale=10, boundaries=(35,)),
        Column(name="job", type="category", vocabulary=("cook", "nurse")),
        Column(name="tags", type="list", vocabulary=("a", "b")),
    )
    schema = Schema(
        features={name: f for column in columns for name, f in column.features().items()},
        table=Table(columns=columns, rows=2, has_header=True, missing=("?",)),
    )
    path = export(tmp_path, Echo(), schema, {"w": np.float32(1)})
    records = [example({"age": 40.0, "job": "nurse", "tags": ["b", "a"]}), example({})]
    parsed = call(path, "examples", examples=records)
    raw = call(path, age=[40.0, np.nan], job=["nurse", ""], tags=[["b", "a"], ["", ""]])
    for out in (parsed, raw):
        assert out["age"].tolist() == [1, 0]
        assert out["job"].tolist() == [2, 0]
        assert out["tags"].tolist() == [[2, 1], [0, 0]]


def test_versions_rise_and_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    paths = [export(tmp_path, Linear(), SCHEMA, {"w": W}) for _ in range(2)]
    names = [os.path.basename(path) for path in paths]
    assert int(names[0]) < int(names[1])
    visible = []

    def fill_the_disk(path):
        visible.extend(name for name in os.listdir(tmp_path / "export") if name.isdigit())
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("trainer.storage.sync", fill_the_disk)
    with pytest.raises(trainer.ConfigError, match="No space left"):
        export(tmp_path, Linear(), SCHEMA, {"w": W})
    assert sorted(visible) == sorted(os.listdir(tmp_path / "export")) == names


def test_an_export_works_on_a_store_behind_the_file_layer(tmp_path):
    url = export(tmp_path, Linear(), SCHEMA, {"w": W}, "file://")
    np.testing.assert_allclose(call(url, **{"hours per-week/é": X})["logits"], X @ W, rtol=1e-5)


def test_a_model_that_calls_python_is_refused(tmp_path):
    class Python(Linear):
        def forward(self, features, context):
            logits = super().forward(features, context)["logits"]
            return {"y": tf.numpy_function(np.sin, [logits], tf.float32)}

    with pytest.raises(trainer.ConfigError, match=r"cannot be exported.*calls Python"):
        export(tmp_path, Python(), SCHEMA, {"w": W})
    assert not (tmp_path / "export").exists()


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    jobs.train(tmp_path)
    job = {"model": jobs.Witness(width=9), "train_data": jobs.Rows()}
    with pytest.raises(trainer.ConfigError, match=r"first is float32\[4, 8\] in the checkpoint"):
        trainer.Trainer(None, trainer.TaskSpec("worker"), tmp_path, **job).export()


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64])
def test_the_export_builds_variables_as_training_does(tmp_path, dtype):
    class Scaled(trainer.Model):
        def forward(self, features, context):
            w = v1.get_variable("w", initializer=np.ones(4, dtype))
            return {"y": tf.linalg.matvec(features["x"], w)}

        def loss(self, outputs, labels):
            return tf.square(outputs["y"] - labels)

    jobs.train(tmp_path, model=Scaled(), export=True)
    x = jobs.Rows().x
    found = call(str(next(tmp_path.glob("export/*"))), x=x, row=np.arange(256))["y"]
    np.testing.assert_allclose(found, x @ jobs.weights(tmp_path)["w"], atol=1e-5)
