"""One value has one meaning, in every format and on every way into a model."""

import json

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs, records
from tests.support.exports import loaded_signature
from tests.support.marks import slow_but
from tests.support.records import read_all
from tests.support.tables import write
from trainer.serving.predict import streaming
from trainer.sources import files

ROWS = 900


class Echo(trainer.Model):
    def forward(self, features, context):
        return {**features, "_loss": features["real"] * tf.compat.v1.get_variable("w", [])}

    def loss(self, outputs, labels):
        return outputs["_loss"]


def drawn(random):
    """Columns of Python values, with some missing."""
    pools = {
        "small": random.integers(-5, 30, 20).tolist(),
        "many": random.integers(10**6, size=400).tolist(),
        "large": (random.integers(2**24, 2**52) + np.arange(20)).tolist(),
        "user_id": random.integers(10**10, 10**15, 20).tolist(),
        "real": (random.integers(-999, 999, 300) / 8).tolist(),
        "word": ["Zürich", "007", "7", "a b", "x,y", "1e3"],
        "other": ["7", "z", "Zürich"],
        "flag": [True, False],
        "tags": [random.choice(list("abcde"), 1 + n % 3).tolist() for n in range(40)],
        "vector": (random.integers(-99, 99, (30, 3)) / 4 + 0.125).tolist(),
    }
    return {
        name: [[None, *pool][pick] for pick in random.integers(1 + len(pool), size=ROWS)]
        for name, pool in pools.items()
    } | {"y": (np.arange(ROWS) % 2).tolist()}


def as_floats(cells):
    """As a data frame keeps whole numbers once one is missing."""
    return [float(cell) if type(cell) is int else cell for cell in cells]


def as_text(cells):
    return ["|".join(map(str, cell)) if isinstance(cell, list) else cell for cell in cells]


def saved(folder, columns):
    """The tables, and then the files that only `predict` reads."""
    floats = {name: as_floats(cells) for name, cells in columns.items()}
    yield write(folder / "a.parquet", **{name: pa.array(c) for name, c in columns.items()})
    yield write(folder / "floats.parquet", **floats)
    for name, each in (("a.csv", columns), ("floats.csv", floats)):
        yield write(folder / name, **{name: as_text(cells) for name, cells in each.items()})
    for name, each in (("a.jsonl", columns), ("floats.jsonl", floats)):
        rows = pa.table(each).to_pylist()
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        yield folder / name
    rows = pa.table(columns).to_pylist()
    rows = [{n: str(v) if n == "flag" else v for n, v in r.items() if v is not None} for r in rows]
    yield records.write_records(folder / "a.tfrecord", map(records.example, rows))


@pytest.mark.parametrize("seed", slow_but([1], [1, 2]))
def test_every_format_gives_training_and_the_export_the_same_features(tmp_path, seed):
    paths = list(saved(tmp_path, drawn(np.random.default_rng(seed))))
    settings = {"types": {"vector": "vector"}, "max_vocabulary": [50_000, 15][seed % 2]}
    source = trainer.TableSource(paths[seed], **settings)
    schema, expected, _ = read_all(source)
    for path in paths[:4]:
        for known in (schema, None):
            _, found, _ = read_all(trainer.TableSource(path, **settings), known)
            np.testing.assert_equal(found, expected, str(path))
    jobs.train(tmp_path / "run", model=Echo(), train_data=source, max_steps=0, export=True)
    predictor = loaded_signature(tmp_path / "run")
    for path in paths:
        streaming.predict_files(predictor, files.find([str(path)]), f"{tmp_path}/out.jsonl", [])
        rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
        for name, values in expected.items():
            found = np.array([row[name] for row in rows], values.dtype)
            np.testing.assert_equal(found, values, f"{name} from {path}")
