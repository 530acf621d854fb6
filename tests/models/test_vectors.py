"""Vectors go into keyed tables from files, and come out of them for the keys in a file."""

import numpy as np
import pyarrow.parquet
import pytest
import tensorflow as tf

import trainer
from tests.support import days, jobs, tables
from tests.support.marks import slow

KEYS = [17, 2**53 + 1, -3]
VECTORS = [[1.0, 2.0], [0.5, -1.0], [3.0, 4.0]]


def source_of(kind, folder):
    items = np.array([*KEYS, 5] * 4)
    if kind == "cell":
        path = tables.write(folder / "rows.csv", user=items % 3, item=items)
        types = {"user": "category", "item": "category"}
        return trainer.TableSource(path, label=[], keys=True, types=types)
    return trainer.ArraySource({"user": items % 3, "item": items.astype(kind)})


def begin(folder, path, kind="int64", table="item", **settings):
    job = {"model": trainer.TwoTower("user", "item", embedding_size=2), "max_steps": 0}
    start = trainer.WarmStart(vectors={table: path})
    jobs.train(
        folder / "run", train_data=source_of(kind, folder), warm_start=start, **job | settings
    )


@pytest.mark.parametrize(
    ("kind", "name"),
    [("cell", "in.parquet"), slow(("int64", "in.csv")), slow(("str", "in.parquet"))],
)
def test_vectors_reach_the_keys_that_the_model_looks_up_and_come_back(tmp_path, kind, name):
    given = tables.write(tmp_path / name, key=[*KEYS, 17, 9], vector=[*VECTORS, VECTORS[0], None])
    begin(tmp_path, given, kind, export=True)
    signature = tf.saved_model.load(str(next(tmp_path.glob("run/export/*")))).signatures["item"]
    keys = tf.constant(KEYS if kind == "int64" else [*map(str, KEYS)])
    with_bias = [[*vector, 0] for vector in VECTORS]
    assert signature(item=keys)["item"].numpy().tolist() == with_bias

    wanted = tables.write(tmp_path / "wanted.csv", n=range(5), ID=[-3, 9, "", 2**53 + 1, "17.0"])
    flags = [f"--train_dir={tmp_path}/run", f"--input={wanted}", f"--output={tmp_path}/out.parquet"]
    days.command("vectors", *flags, "--table=item", "--key=id")
    found = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert found["key"][3] == str(2**53 + 1)
    last = None if kind == "str" else with_bias[0]
    assert found["vector"] == [with_bias[2], None, None, with_bias[1], last]
    assert "Did you mean 'item'" in days.command(
        "vectors", *flags, "--table=items", "--key=id", code=2
    )
    same = [*flags, f"--input={tmp_path}/out.parquet", "--table=item", "--key=key"]
    assert "is also the input" in days.command("vectors", *same, code=2)
    assert "no column 'i'" in days.command("vectors", *flags, "--table=item", "--key=i", code=2)


@pytest.mark.parametrize(
    ("columns", "table", "words"),
    [
        ({"key": [1], "vector": [[1.0]]}, "item", "no vector of 2 or 3 finite numbers"),
        ({"key": [1], "vector": [[1.0, 1e39]]}, "query", "no vector of 2 finite numbers"),
        ({"key": [1, 1], "vector": VECTORS[:2]}, "item", "two different vectors"),
        ({"key": ["a"], "vector": VECTORS[:1]}, "item", "keys are integers"),
        ({"id": [1], "vector": VECTORS[:1]}, "item", "no column 'key'"),
        ({"key": [1], "vector": VECTORS[:1]}, "items", "Did you mean 'item'"),
    ],
)
def test_bad_vectors_begin_no_run(tmp_path, columns, table, words):
    with pytest.raises(trainer.TrainerError, match=words):
        begin(tmp_path, tables.write(tmp_path / "in.parquet", **columns), table=table)
    assert not list(tmp_path.glob("run/model.*"))
