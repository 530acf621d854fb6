"""Several labels, no label, and a weight for each row, from every source."""

import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import trainer
from tests.support import jobs
from tests.support.marks import slow_but
from tests.support.records import example, write_records
from tests.support.tables import save, text

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=40).round(2).astype("f")
LABELS = {"price": X * 3 + 0.125, "sold": (X + RANDOM.normal(size=40) > 0).astype(int)}
WEIGHTS = RANDOM.integers(0, 4, 40).astype("f")
COLUMNS = {"x": X, **LABELS, "w": WEIGHTS}


def table(folder, **settings):
    rows = [list(map(str, row)) for row in zip(*COLUMNS.values(), strict=True)]
    return trainer.TableSource(
        save(folder, text(rows, list(COLUMNS))), types={"x": "raw"}, **settings
    )


def records(folder, **settings):
    rows = [example({name: values[row] for name, values in COLUMNS.items()}) for row in range(40)]
    return trainer.TFRecordSource(write_records(folder / "a.tfrecord", rows), **settings)


def npz(folder, **settings):
    np.savez(folder / "a.npz", **COLUMNS)
    return trainer.NpzSource(folder / "a.npz", **settings)


def arrays(folder, label, weight=None):
    return trainer.ArraySource({"x": X}, {n: COLUMNS[n] for n in label}, COLUMNS.get(weight))


def dataset(folder, label, weight=None):
    parts = ({"x": X}, {name: COLUMNS[name] for name in label}, *[WEIGHTS] * bool(weight))
    return trainer.DatasetSource(
        lambda: tf.data.Dataset.from_tensor_slices(parts).batch(7), batched=True
    )


class Heads(trainer.Model):
    def forward(self, features, context):
        w = tf.compat.v1.get_variable("slopes", initializer=[1.0, 1.0])
        return {"price": features["x"] * w[0], "sold": features["x"] * w[1]}

    def loss(self, outputs, labels):
        if labels is None:
            return outputs["price"] ** 2
        return sum((outputs[name] - tf.cast(labels[name], tf.float32)) ** 2 for name in LABELS)

    def metrics(self, outputs, labels):
        if labels is None:
            return {}
        error = tf.abs(outputs["price"] - labels["price"])
        return {"mae": error, "auc": trainer.Metric.auc(labels["sold"], outputs["sold"])}


def one_step(folder, source, **settings):
    job = {
        "optimizer": trainer.SGD(0.1),
        "batch_size": 40,
        "train_data": source,
        "eval_data": source,
    }
    result = jobs.train(folder / "run", model=Heads(), **{**job, **settings})
    return jobs.weights(folder / "run")["slopes"], result.metrics


@pytest.mark.parametrize("make", slow_but([table], [table, records, npz, arrays, dataset]))
def test_two_labels_and_weights_against_numpy(tmp_path, make):
    source = make(tmp_path, label=list(LABELS), weight="w")
    slopes, metrics = one_step(tmp_path, source, export=True, accumulation_steps=3)
    expected = [1 - 0.1 * np.mean(WEIGHTS * 2 * (X - y) * X) for y in LABELS.values()]
    np.testing.assert_allclose(slopes, expected, 1e-5)
    errors = [slope * X - y for slope, y in zip(slopes, LABELS.values(), strict=True)]
    assert metrics == pytest.approx(
        {
            "loss": np.average(errors[0] ** 2 + errors[1] ** 2, weights=WEIGHTS),
            "mae": np.average(abs(errors[0]), weights=WEIGHTS),
            "auc": roc_auc_score(LABELS["sold"], slopes[1] * X, sample_weight=WEIGHTS),
            "examples": 40,
        },
        rel=1e-5,
    )
    served = tf.saved_model.load(str(next(tmp_path.glob("run/export/*"))))
    assert list(served.signatures["serving_default"].structured_input_signature[1]) == ["x"]


@pytest.mark.parametrize("make", slow_but([arrays], [table, records, npz, arrays, dataset]))
def test_no_label(tmp_path, make):
    slopes, _ = one_step(tmp_path, make(tmp_path, label=[]))
    np.testing.assert_allclose(slopes, [1 - 0.2 * np.mean(X**2), 1], 1e-5)


def test_evaluation_rows_need_no_weights_and_may_have_their_own(tmp_path):
    train = table(tmp_path, label=list(LABELS), weight="w")
    rows = [list(map(str, row)) for row in zip(X, *LABELS.values(), WEIGHTS[::-1], strict=True)]
    path = save(tmp_path, text(rows, ["x", *LABELS, "other"]), "held.csv")
    slopes, plain = one_step(tmp_path, train, eval_data=trainer.TableSource(path))
    job = {
        "model": Heads(),
        "train_data": train,
        "eval_data": trainer.TableSource(path, weight="other"),
    }
    own = trainer.Trainer(None, trainer.TaskSpec("worker"), tmp_path / "run", **job).evaluate()
    errors = abs(slopes[0] * X - LABELS["price"])
    expected = [np.average(errors, weights=weights) for weights in (None, WEIGHTS[::-1])]
    assert [plain["mae"], own["mae"]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("make", [table, records, npz])
def test_a_feature_cannot_become_the_weight(tmp_path, make):
    one_step(tmp_path, make(tmp_path, label=list(LABELS)), max_steps=0, eval_data=None)
    with pytest.raises(trainer.ConfigError, match=r"'w'.* cannot"):
        one_step(tmp_path, make(tmp_path, label=list(LABELS), weight="w"), epochs=2)


@pytest.mark.parametrize("bad", [-1, np.nan])
@pytest.mark.parametrize("make", [table, arrays])
def test_a_bad_weight_is_refused_with_its_row(tmp_path, monkeypatch, make, bad):
    monkeypatch.setitem(COLUMNS, "w", np.where(np.arange(40) == 9, bad, 1))
    with pytest.raises(trainer.DataError, match=r"(row 10 of the data|row 9).* 0 or more"):
        one_step(tmp_path, make(tmp_path, label=list(LABELS), weight="w"))
