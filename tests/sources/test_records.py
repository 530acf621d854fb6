"""TFRecord, .npz, IDX and tf.data sources."""

import gzip
import struct

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs
from tests.support.marks import slow_but
from tests.support.records import example, read_all, write_records

RECORDS = [example({"x": [i / 2, 1.0], "name": f"n{i}", "label": i % 3}) for i in range(20)]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_examples_read_back(tmp_path, compression):
    write_records(tmp_path / "a.tfrecord", RECORDS[:7], compression)
    write_records(tmp_path / "b.tfrecord", RECORDS[7:], compression)
    schema, features, labels = read_all(trainer.TFRecordSource(tmp_path))
    assert features["x"].tolist() == [[i / 2, 1] for i in range(20)]
    assert features["name"][13] == b"n13"
    assert labels.tolist() == [i % 3 for i in range(20)] and len(schema.classes) == 3


def test_sequence_examples_come_padded_with_lengths(tmp_path):
    stored = [example({"label": "ab"[n % 2]}, {"steps": [[1.0, n]] * n}) for n in (2, 1, 3)]
    path = write_records(tmp_path / "a", stored)
    schema, features, labels = read_all(trainer.TFRecordSource(path))
    assert features["steps_length"].tolist() == [2, 1, 3]
    assert features["steps"][1].tolist() == [[1, 1], [0, 0], [0, 0]]
    assert (schema.classes, labels.tolist()) == (("a", "b"), [0, 1, 1])


@pytest.mark.parametrize("within", [2, 20])
def test_a_corrupt_record_is_named_and_skipping_is_counted_and_capped(tmp_path, messages, within):
    path = tmp_path / "a.tfrecord"
    write_records(path, RECORDS)
    data = bytearray(path.read_bytes())
    offsets = np.cumsum([0, *(len(record) + 16 for record in RECORDS)])
    for index in (4, 9):
        data[offsets[index] + within] ^= 0xFF
    path.write_bytes(data)
    for allowed, index in ((0, 4), (1, 9)):
        with pytest.raises(trainer.DataError, match=f"a.tfrecord at byte offset {offsets[index]}"):
            read_all(trainer.TFRecordSource(path, max_corrupt_records=allowed))
    _, features, _ = read_all(trainer.TFRecordSource(path, max_corrupt_records=2))
    assert (features["x"][:, 0] * 2).tolist() == [i for i in range(20) if i not in (4, 9)]
    assert "Skipped 2 corrupt records" in messages.text


def test_a_missing_key_lists_what_was_expected_and_found(tmp_path):
    path = write_records(tmp_path / "a", RECORDS)
    with pytest.raises(trainer.DataError) as raised:
        read_all(trainer.YouTube8MSource(path))
    for words in ("mean_rgb", "1024", "name", "x"):
        assert words in str(raised.value)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(tmp_path, write):
    x = np.asfortranarray(np.arange(24.0).reshape(6, 4))
    write(tmp_path / "a.npz", x=x, label=np.array(list("abcabc")))
    schema, features, labels = read_all(trainer.NpzSource(tmp_path / "a.npz"))
    assert (features["x"] == x).all() and labels.tolist() == [0, 1, 2] * 2
    assert schema.classes == ("a", "b", "c")


def test_idx_plain_gzipped_and_cut_short(tmp_path):
    images = np.arange(60, dtype=np.uint8).reshape(5, 3, 4)
    content = struct.pack(">4I", 0x803, 5, 3, 4) + images.tobytes()
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(
        struct.pack(">2I5B", 0x801, 5, 0, 1, 2, 1, 0)
    )
    _, features, labels = read_all(trainer.IdxSource(tmp_path))
    assert (next(iter(features.values())) == images).all() and labels.tolist() == [0, 1, 2, 1, 0]
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content[:-3]))
    with pytest.raises(trainer.DataError, match="cut short"):
        read_all(trainer.IdxSource(tmp_path))


@pytest.mark.parametrize("batched", slow_but([True], [False, True]))
def test_a_dataset_trains_each_row_once_across_a_resume(tmp_path, batched):
    def rows():
        dataset = tf.data.Dataset.from_tensor_slices(jobs.Rows().read(np.arange(256)))
        return dataset.batch(50) if batched else dataset

    jobs.train(tmp_path, train_data=trainer.DatasetSource(rows), max_steps=7)
    jobs.train(tmp_path, train_data=trainer.DatasetSource(rows), epochs=2)
    assert set(jobs.times_seen(tmp_path)) == {2}
