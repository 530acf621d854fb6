"""The shards of `predict`, in order, are its whole output."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs, records
from tests.support.exports import loaded_signature
from trainer.serving.predict import shares, streaming
from trainer.sources import files


class Echo(trainer.Model):
    def forward(self, features, context):
        return {"x": features["x"]}

    def loss(self, outputs, labels):
        return outputs["x"] * tf.compat.v1.get_variable("w", [])


@pytest.fixture(scope="module")
def signature(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    (folder / "a.csv").write_text("x,y\n" + "".join(f"{n / 7},{n % 2}\n" for n in range(20)))
    source = trainer.TableSource(folder / "a.csv", types={"x": "raw"})
    jobs.train(folder / "run", model=Echo(), train_data=source, max_steps=0, export=True)
    return loaded_signature(folder / "run")


def predict(signature, folder, shard=None, suffix="csv"):
    output = folder.with_name(f"out.{suffix}")
    streaming.predict_files(signature, files.find([str(folder)]), str(output), ["key"], shard)
    return pd.read_parquet(output) if suffix == "parquet" else pd.read_csv(output, dtype=str)


def save(path, start, count):
    frame = pd.DataFrame({"x": np.arange(start, start + count, dtype="f")})
    frame["key"] = [f"k\n{n}" if "quoted" in path.name else f"k{n}" for n in frame.x]
    text = frame.to_csv(index=False).replace("\n17", "\n,\n,\n17")
    match path.suffix:
        case ".parquet":
            frame.to_parquet(path, row_group_size=300)
        case ".npz":
            np.savez(path, x=frame.x, key=frame.key.to_numpy(str))
        case ".tfrecord":
            records.write_records(path, map(records.example, frame.to_dict("records")))
        case ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
        case suffix:
            path.write_bytes(gzip.compress(text.encode()) if suffix == ".gz" else text.encode())


@pytest.mark.parametrize(
    "name", ["plain.csv", "quoted.csv", "a.csv.gz", "a.parquet", "a.npz", "a.tfrecord", "a.jsonl"]
)
def test_each_row_is_in_one_shard(signature, tmp_path, monkeypatch, name):
    monkeypatch.setattr(shares, "_WINDOW_BYTES", 64)
    monkeypatch.setattr(shares, "_SPAN_BYTES", 1000)
    (folder := tmp_path / "in").mkdir()
    for number, count in enumerate([2000, 2, 500]):
        save(folder / f"{number}-{name}", 2500 * number, count)
    whole = predict(signature, folder)
    found = [predict(signature, folder, shares.Shard(n, 5)) for n in range(5)]
    pd.testing.assert_frame_equal(pd.concat(found, ignore_index=True), whole)
    assert len(whole) >= 2502 and min(map(len, found)) > 200


def test_a_shard_reads_only_its_share_and_an_empty_one_has_the_columns(signature, tmp_path):
    (folder := tmp_path / "in").mkdir()
    rows = "".join(f"{n},{n:05d} \n" for n in range(30_000))
    (folder / "a.csv").write_text(f"x,key\n{rows[:-7]}\nnot a row,,,\n{rows}")
    found = predict(signature, folder, shares.Shard(3, 4), "parquet")
    assert found.iloc[-1].tolist() == ["29999 ", 29999] and len(found) == pytest.approx(15_000, 0.1)
    (folder / "a.csv").write_text("x,key\n1,a\n")
    found = [predict(signature, folder, shares.Shard(n, 3), "parquet") for n in range(3)]
    assert sorted(map(len, found)) == [0, 0, 1] and {tuple(each) for each in found} == {
        ("key", "x")
    }


def test_no_cut_falls_in_a_quoted_cell_however_long(signature, tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "_WINDOW_BYTES", 64)
    (folder := tmp_path / "in").mkdir()
    rows, cell = "".join(f"{n},k{n}\n" for n in range(600)), "7,seven\nwords\n" * 2000
    (folder / "a.csv").write_text(f'x,key\n{rows}-1,"{cell}"\n{rows}')
    found = pd.concat(predict(signature, folder, shares.Shard(n, 3)) for n in range(3))
    assert found.x.astype(float).tolist() == [*range(600), -1, *range(600)]


@pytest.mark.parametrize("text", ["8/8", "-1/8", "1", "a/b", "0/0", "1/2/3"])
def test_a_shard_that_is_none_is_refused(text):
    with pytest.raises(trainer.ConfigError, match="counts from 0"):
        shares.Shard.parse(text)
