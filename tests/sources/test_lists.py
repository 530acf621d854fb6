"""Lists, vectors and nested values are read as what they are, and an export agrees."""

import json

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import trainer
from tests.support import records, tables
from tests.support.tables import values
from trainer.features import encoding, tensors
from trainer.features.tensors import encode_tensors

RANDOM = np.random.default_rng(0)
LISTS = [[f"t{n}" for n in RANDOM.choice(20, RANDOM.integers(5), False)] for _ in range(400)]
WEIGHTS = [{tag: int(RANDOM.integers(1, 99)) / 8 for tag in tags} for tags in LISTS]
VECTORS = (RANDOM.normal(size=(400, 6)) * (RANDOM.random((400, 6)) < 0.6)).round(3).tolist()
LABELS = [0, 1] * 200
SPARK = pa.struct(
    {
        "type": "int8",
        "size": "int32",
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def read(tmp_path, cells, name="a.csv", **settings):
    schema, found = values(tables.write(tmp_path / name, cell=cells, y=LABELS), **settings)
    return schema, found["cell"]


def pairs(inner, between=",", around="{}"):
    return lambda row: around.format(between.join(inner.format(*pair) for pair in row.items()))


@pytest.mark.parametrize(
    "printed",
    [
        *(str, json.dumps, lambda tags: str(tuple(tags)), lambda tags: str(np.array(tags))),
        lambda tags: str(list(np.array(tags))),
        lambda tags: "{" + ",".join(tags) + "}",
        lambda tags: f"[{', '.join(tags)}]",
        lambda tags: f"WrappedArray({', '.join(tags)})",
        lambda tags: f"frozenset({{{json.dumps(tags)[1:-1]}}})",
        lambda tags: f"c({json.dumps(tags)[1:-1]})",
        *(mark.join for mark in ("|", ", ", ";", " ", "^", "/", "\x02")),
    ],
)
def test_a_list_is_read_however_it_is_joined_or_wrapped(tmp_path, printed):
    assert read(tmp_path, list(map(printed, LISTS)))[1] == LISTS


@pytest.mark.parametrize("printed", [str, json.dumps])
def test_quoted_values_keep_their_marks(tmp_path, printed):
    lists = [["a, b", "it's", "é\n字"], ['5" [x]', "a|b"], [], ["a, b"]] * 100
    assert read(tmp_path, list(map(printed, lists)))[1] == lists


@pytest.mark.parametrize(
    "printed",
    [
        *(str, json.dumps, lambda row: str(list(row.items()))),
        *(pairs("{}:{}", mark) for mark in (",", " ", "|", "; ")),
        pairs("{}={}", ";"),
        lambda row: f"Counter({row})",
        lambda row: json.dumps([{"name": tag, "w": weight} for tag, weight in row.items()]),
        pairs("{}\x03{}", "\x02"),
        pairs("{} -> {}", ", ", "{{{}}}"),
        pairs("{}={}", ", ", "{{{}}}"),
    ],
)
def test_a_list_has_its_weights(tmp_path, printed):
    assert read(tmp_path, list(map(printed, WEIGHTS)))[1] == WEIGHTS


def test_quantised_measures_are_a_vector(tmp_path):
    rows = np.random.default_rng(1).integers(-128, 128, (400, 16))
    np.testing.assert_allclose(read(tmp_path, rows.tolist(), "a.parquet")[1], rows, atol=1e-3)


@pytest.mark.parametrize(
    "kind",
    [pa.map_(pa.string(), pa.float32()), pa.list_(pa.struct({"k": "string", "w": "double"}))],
)
def test_maps_are_weighted_lists(tmp_path, kind):
    assert (
        read(tmp_path, pa.array([[*w.items()] for w in WEIGHTS], kind), "a.parquet")[1] == WEIGHTS
    )


def test_an_object_of_many_keys_in_json_lines_is_a_map(tmp_path):
    rows = (json.dumps({"cell": w, "y": y}) + "\n" for w, y in zip(WEIGHTS, LABELS, strict=True))
    assert values(tables.save(tmp_path, "".join(rows), "a.jsonl"))[1]["cell"] == WEIGHTS


@pytest.mark.parametrize("words", [["09:05", "13:30", "22:00"], ["user:17", "user:90210", "ad:4"]])
def test_times_and_prefixes_are_no_weights(tmp_path, words):
    lists = [RANDOM.choice(words, RANDOM.integers(1, 4), False).tolist() for _ in LABELS]
    assert read(tmp_path, list(map("|".join, lists)))[1] == lists


def sparse(vector, size=6):
    places = np.flatnonzero(vector).tolist()
    return {"type": 0, "size": size, "indices": places, "values": [vector[n] for n in places]}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("a.csv", map(str, VECTORS)),
        ("a.csv", (str(np.array(vector)) for vector in VECTORS)),
        ("a.csv", (" ".join(map(str, vector)) for vector in VECTORS)),
        ("a.csv", ("({size},{indices},{values})".format(**sparse(vector)) for vector in VECTORS)),
        ("a.parquet", [{"type": 1, "values": vector} for vector in VECTORS]),
        ("a.parquet", [sparse(v) if v[0] > 0 else {"type": 1, "values": v} for v in VECTORS]),
    ],
    ids=["list", "NumPy", "spaces", "sparse text", "Spark", "Spark, sparse and dense"],
)
def test_vectors_are_numbers(tmp_path, name, cells):
    cells = list(cells) if name.endswith("csv") else pa.array(cells, SPARK)
    np.testing.assert_allclose(read(tmp_path, cells, name)[1], VECTORS, atol=1e-5)


def test_flags_in_a_row_are_a_vector_and_ids_a_list(tmp_path):
    flags = np.eye(4, dtype=int)[RANDOM.integers(4, size=400)].tolist()
    np.testing.assert_allclose(read(tmp_path, list(map(str, flags)))[1], flags, atol=1e-5)
    ids = [(100 + RANDOM.choice(20, 3, False)).tolist() for _ in LABELS]
    assert read(tmp_path, list(map(str, ids)))[1] == [list(map(str, row)) for row in ids]


def test_a_long_sparse_vector_is_a_weighted_list(tmp_path):
    _, found = read(tmp_path, pa.array([sparse(v, 1 << 18) for v in VECTORS], SPARK), "a.parquet")
    assert found == [{str(n): x for n, x in enumerate(vector) if x} for vector in VECTORS]


def test_a_vector_of_another_length_is_refused_by_its_row(tmp_path):
    with pytest.raises(trainer.DataError, match="row 400 of the data, does not have the 6 numbers"):
        read(tmp_path, [*map(str, VECTORS[1:]), "[0.5, 1.5]"])


def test_the_fields_of_a_struct_are_columns(tmp_path):
    cells = [{"town": "Oslo", "at": {"x": 0.5}, "seen": [{"ad": "a", "page": "p"}]}, None]
    path = tables.write(tmp_path / "a.parquet", visit=cells, n=[1.5, 2.5], y=[0, 1])
    found = values(path)[1]
    assert found["visit.town"] == ["Oslo", ""] and found["visit.at.x"][0] == 0.5
    assert (found["visit.seen.ad"], found["visit.seen.page"]) == ([["a"], []], [["p"], []])
    assert list(values(path, types={"visit": "ignore"})[1]) == ["n", "y"]


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("printed", [lambda row: "|".join(row), pairs("{}:{}", "|")])
def test_an_export_reads_a_joined_cell_as_training_does(tmp_path, printed, keys):
    cells = list(map(printed, WEIGHTS))
    path = tables.write(tmp_path / "a.csv", cell=cells, y=LABELS)
    schema, features, _ = records.read_all(trainer.TableSource(path, keys=keys))
    for given in (tf.constant(cells)[:, None], tf.strings.split(cells, "|").to_tensor()):
        served = encode_tensors(schema, {"cell": given})
        assert served.keys() == features.keys()
        for name, found in served.items():
            np.testing.assert_array_equal(found, features[name], name)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Give its values one by one"):
        encode_tensors(schema, {"cell": tf.constant([["['t1', 't2']"]])})


@pytest.mark.parametrize("distance", [1024, 1024**2])
def test_long_texts_with_two_bytes_swapped_have_keys_of_their_own(distance):
    texts = [f"{a}{'x' * (distance - 1)}{b}" for a, b in ("ab", "ba")]
    old, new = (encoding.fingerprints_of(texts, revision) for revision in (1, 2))
    assert old[0] == old[1] and new[0] != new[1]
    for revision, expected in ((1, old), (2, new)):
        found = tensors.text_keys(tf.constant(texts), revision) - encoding.MISSING_KEY
        assert found.numpy().tolist() == expected.tolist()
    assert encoding.fingerprints_of(["short"], 1) == encoding.fingerprints_of(["short"], 2)


@pytest.mark.parametrize("first", [0, 10**7, 2**60])
def test_under_keys_a_new_whole_number_has_a_key_of_its_own(tmp_path, first):
    def features(name, start, schema=None):
        path = tables.write(tmp_path / name, item=start + np.arange(400) % 5, y=LABELS)
        return records.read_all(trainer.TableSource(path, keys=True), schema)[:2]

    schema, old = features("a.csv", first)
    _, new = features("b.csv", first + 3, schema)
    assert len({*old["item/value"], *new["item/value"]}) == 8
    assert new["item/value"][0] == old["item/value"][3]
    raw = str(first + 3) if first else first + 3.0
    assert (
        encode_tensors(schema, {"item": tf.constant([raw])})["item/value"] == new["item/value"][0]
    )
