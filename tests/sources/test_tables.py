"""Tables as people save them."""

import bz2
import gzip
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import tensorflow as tf

import trainer
from tests.support import jobs
from tests.support.records import read_all
from tests.support.tables import HEADER, ROWS, TAGS, TOWNS, save, text
from trainer.features.tensors import encode_tensors
from trainer.sources.cache import rows as row_cache
from trainer.sources.tables import delimited


def only(column, change):
    return lambda index, value: change(value) if index == column and value else value


def contents(path, schema=None, **settings):
    schema, features, labels = read_all(trainer.TableSource(path, **settings), schema)
    return schema, [*(values.tolist() for values in features.values()), labels.tolist()]


def german(value):
    return f"{float(value):,.2f}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "tabs": text(separator="\t"),
    "semicolons and decimal commas": text(separator=";", cell=only(2, german)),
    "a separator hint": "sep=;\n" + text(separator=";"),
    "thousands and currency": text(cell=only(2, lambda v: f'"${float(v):,.2f}"')),
    "no header": text(header=None),
    "a title": "Sales, by town\n\n" + text(),
    "a padded title": "Sales,,,,,\nExported,2024,,,,\n,,,,,\n" + text(),
    "a BOM and CRLF": text().replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": text().replace("\n", "\r"),
    "UTF-16": text(separator="\t").encode("utf-16"),
    "cp1252": text().encode("cp1252"),
    "UTF-16 with no BOM": text().encode("utf-16-be"),
    "UTF-16 with no BOM, little-endian": text().encode("utf-16-le"),
    "UTF-32": text().encode("utf-32"),
    "bzip2": bz2.compress(text().encode(), 1),
    "xz": lzma.compress(text().encode()),
    "gzip": gzip.compress(text().encode()),
    "padding": text(cell=lambda _, value: f"  {value} "),
    "padded quotes": text(separator=", ", cell=lambda _, value: f'"{value}"'),
    "blank lines": text().replace("yes\n", "yes\n\n  \n,,,,,\n"),
    "missing marks": text(cell=lambda index, value: value or ["NA", "?", "", "NULL"][index]),
    "trailing separators": text().replace("\n", ",\n"),
    "joined files": text(ROWS[:9]) + text(ROWS[9:]),
    "a row index": text([[str(i), *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "whole numbers as floats": text(cell=only(0, lambda v: v + ".0")),
    "dates day first": text(cell=only(4, lambda v: "/".join(v.split("-")[::-1]))),
    "dates month first": text(cell=only(4, lambda v: f"3/{int(v[-2:])}/2024 0:00")),
    "labels with a full stop": text(cell=only(5, lambda v: v + ".")),
}


@pytest.fixture
def clean(tmp_path):
    return contents(save(tmp_path, text(), "clean.csv"))


def test_what_the_clean_file_gives(clean):
    schema, (age, age_bucket, town, _, _, tags, tag_counts, *_, labels) = clean
    kinds = [column.type for column in schema.table.columns]
    assert kinds == ["number", "category", "number", "list", "date", "label"]
    assert (schema.task, schema.classes) == ("binary", ("no", "yes"))
    ages = np.array([float(row[0] or "nan") for row in ROWS])
    scaled = np.nan_to_num((ages - np.nanmean(ages)) / np.nanstd(ages))
    np.testing.assert_allclose(age, scaled, atol=1e-5)
    assert age_bucket[:7] == [1, 2, 3, 4, 5, 0, 7]
    towns, words = (("", *schema.table.columns[index].vocabulary) for index in (1, 3))
    assert [towns[index] for index in town[:4]] == TOWNS
    assert ["|".join(words[i] for i in row[:n]) for row, n in zip(tags, tag_counts, strict=True)][
        :8
    ] == TAGS
    assert labels == [int(i % 3 == 0) for i in range(40)]


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_clean_result(tmp_path, clean, way):
    path = save(tmp_path, SAVED[way])
    assert contents(path)[1] == clean[1]
    assert contents(path, clean[0])[1] == clean[1]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("padding", [4, 2**16 - 16, 10**6])
def test_the_first_accent_may_come_late(tmp_path, encoding, padding):
    """The middle case splits a character between two reads, and "BM" also starts a bitmap."""
    rows = "a,y\n" + "x,0\n" * (padding // 4) + "x,1\n" + "BMW 123£,1\n" * 2
    schema, _ = contents(save(tmp_path, rows.encode(encoding), "unpacked.csv.gz"))
    assert set(schema.table.columns[0].vocabulary) == {"x", "BMW 123£"}


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (b"a,y\nx\0,0\n" + b"x,1\n" * 10**5 + "Zürich,0\n".encode() * 2, {}),
        ("a\x01y\nZürich\x010\nx\x011\n".encode("cp1252"), {"separator": "\x01"}),
        (b"a,y\nZ\xfcrich,0\n\x81,1\n", {}),
    ],
    ids=["an early NUL", "control bytes", "an undefined byte"],
)
def test_odd_bytes_do_not_mislead_the_choice_of_encoding(tmp_path, content, settings):
    schema, _ = contents(save(tmp_path, content), **settings)
    assert "Zürich" in schema.table.columns[0].vocabulary


def test_parquet_and_folders_of_reordered_files(tmp_path, clean):
    table = pyarrow.csv.read_csv(tmp_path / "clean.csv")
    table = table.set_column(3, "tags", pa.array([row[3].split("|") for row in ROWS]))
    (folder := tmp_path / "parts").mkdir()
    pyarrow.parquet.write_table(table[:25], folder / "a.parquet")
    pyarrow.parquet.write_table(table[25:].select(HEADER[::-1]), folder / "b.parquet")
    (folder / "_SUCCESS").touch()
    assert contents(folder)[1] == clean[1]


def test_blocks_may_end_inside_quotes(tmp_path, monkeypatch):
    rows = [[f'"line\n{i % 3} ""x"""', '5" disk', str(i % 2)] for i in range(60)]
    path = save(tmp_path, text(rows, ["note", "size", "y"]))
    whole = contents(path)
    assert whole[0].table.columns[0].vocabulary[0] == 'line\n0 "x"'
    monkeypatch.setattr(delimited.DelimitedTable, "_block_size", lambda *_: 50)
    assert contents(save(tmp_path, path.read_bytes(), "again.csv")) == whole


def test_repeated_names_keys_and_overrides_are_printed(tmp_path, messages):
    rows = [[f"k{i}", str(i % 4), str(i % 7), str(i * 0.5) if i else ""] for i in range(80)]
    path = save(tmp_path, text(rows, ["ref", "a", "a", "y"]))
    schema, _ = contents(path, types={"a_2": "category"})
    found = [(column.name, column.type) for column in schema.table.columns]
    assert found == [("ref", "ignore"), ("a", "number"), ("a_2", "category"), ("y", "label")]
    for words in ("regression", "a value of its own", "1 skipped with no label"):
        assert words in messages.text
    assert contents(path, label=1)[0].classes == ("0", "1", "2", "3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text([]), "has no rows"),
        (text() + "1,2,3\n", "line 42, has 3 cells where the others have 6"),
        (text() + '1,a,2,b,2024-01-01,"no\n', "never closed"),
        (text() + "old,a,2,b,2024-01-01,no\n", "row 41 of the data, has 'old' in column 'age'"),
        ("a;y\n1,234;x\n2,500;z\n", "TableSource.decimal"),
        ("a,y\n01/02/2024,x\n03/04/2024,z\n", "TableSource.date_format"),
        ("a,y\n1,x\n2,x\n", "only the value 'x'"),
        (gzip.compress(text().encode(), mtime=0)[:-30], "cut short"),
        (text().encode() + b"1,ab\xc3,2,b,2024-01-01,no\n", r"is not utf-8 at .*1,ab"),
        (b"PK\x03\x04....", "workbook"),
        ("a,y\n" + "1" * (9 << 20) + ",x\n", "more than 4 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(trainer.DataError, match=message):
        contents(save(tmp_path, content))


def test_a_label_outside_the_training_classes_is_an_error(tmp_path, clean):
    path = save(tmp_path, text().replace("yes", "maybe", 1))
    with pytest.raises(trainer.DataError, match="row 1 of the data, has the label 'maybe'"):
        contents(path, clean[0])


def test_the_held_out_fifth_is_the_rest(tmp_path):
    path = save(tmp_path, text([[str(i), str(i // 50)] for i in range(100)], ["n", "y"]))
    schema, (train, _) = contents(path, split="train", types={"n": "id"})
    _, (held, labels) = contents(path, schema, split="eval")
    assert sorted(train + held) == list(range(100)) and sum(labels) * 2 == len(held) == 20


def test_serving_encodes_as_training_does(tmp_path):
    schema, features, _ = read_all(trainer.TableSource(save(tmp_path, text()), max_vocabulary=2))
    columns = list(zip(*ROWS, strict=True))
    raw = {
        "age": tf.constant([float(value or "nan") for value in columns[0]]),
        "town": tf.constant([f" {town or 'NA'}" for town in columns[1]]),
        "price": tf.constant([float(value) for value in columns[2]]),
        "tags": tf.strings.split(columns[3], "|").to_tensor(),
        "day": tf.constant(np.array(columns[4], "datetime64[D]").astype("f")),
    }
    for name, values in encode_tensors(schema, raw).items():
        np.testing.assert_array_equal(values, features[name], name)


@pytest.mark.slow
def test_a_large_file_sorted_by_class_trains_properly(tmp_path, monkeypatch):
    for name, value in {"_IN_MEMORY_BYTES": 1, "_BLOCK_BYTES": 512, "_WINDOW_BLOCKS": 24}.items():
        monkeypatch.setattr(row_cache, name, value)
    labels = np.arange(12_000) // 3000
    noisy = labels + np.random.default_rng(0).normal(0, 0.15, len(labels))
    path = save(
        tmp_path,
        text([[f"{x:.4f}", f"c{y}"] for x, y in zip(noisy, labels, strict=True)], ["x", "y"]),
    )
    train, held = (trainer.TableSource(path, split=split) for split in ("train", "eval"))
    job = {"model": trainer.WideAndDeep(), "optimizer": trainer.Adam(0.01), "batch_size": 64}
    result = jobs.train(tmp_path / "run", train_data=train, eval_data=held, **job)
    assert train.read_locality() and result.metrics["accuracy"] > 0.97


@pytest.mark.slow
def test_regression_learns_crosses_and_lists(tmp_path):
    random = np.random.default_rng(0)
    blue = [np.mean(np.array(tags.split("|")) == "blue") for tags in TAGS]
    rows = [
        [f"a{a}", f"b{b}", TAGS[t], str(5000.5 + 900 * (a == b) + 400 * blue[t])]
        for a, b, t in random.integers(0, [3, 3, 8], (2000, 3))
    ]
    source = trainer.TableSource(save(tmp_path, text(rows, ["a", "b", "tags", "y"])))
    job = {
        "train_data": source,
        "eval_data": source,
        "optimizer": trainer.Adagrad(0.5),
        "epochs": 3,
    }
    errors = [
        jobs.train(
            tmp_path / str(len(crosses)), model=trainer.WideAndDeep([], crosses=crosses), **job
        ).metrics["rmse"]
        for crosses in ([], [["a", "b"]])
    ]
    assert errors[0] > 400 and errors[1] < 30
