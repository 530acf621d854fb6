"""A table is read as its owner meant it."""

import datetime
import decimal
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import trainer
from tests.support import records, tables
from tests.support.records import read_all
from tests.support.tables import save, write
from trainer.features.tensors import encode_tensors

ROWS = 1200
NAMES = {
    "long.csv": [6 * 10**18 + n for n in range(40)],
    "grouped.csv": [f"{6 * 10**18 + n:,}" for n in range(40)],
    "longer.csv": [10**25 + n for n in range(40)],
    "long.parquet": [2**63 - 1 - n for n in range(40)],
    "past float32.csv": [2**24 + n for n in range(40)],
    "many.csv": list(range(1, 301)),
    "zeros.csv": [f"{n:0{width}}" for n in (7, 12) for width in (2, 3, 4, 5)],
    "floats.parquet": [48_200_000_000.0 + n for n in range(20)],
    "bytes.parquet": [bytes([200 + n] * 16) for n in range(20)],
    "decimals.parquet": [decimal.Decimal(10**17 + n) for n in range(20)],
    "durations.parquet": [datetime.timedelta(days=n) for n in range(20)],
    "booleans.parquet": [True, False],
}


def read(path, schema=None, **settings):
    return read_all(trainer.TableSource(path, **settings), schema)


def labels(count=ROWS):
    return np.arange(count) % 2


@pytest.mark.parametrize("name", NAMES)
def test_values_that_differ_as_written_get_ids_that_differ(tmp_path, name):
    cells = (NAMES[name] * ROWS)[:ROWS]
    schema, features, _ = read(write(tmp_path / name, thing=cells, y=labels()))
    ids = [features[n].tolist() for n, feature in schema.features.items() if feature.cardinality]
    pairs = set(zip(cells, ids[-1], strict=True))
    assert len(pairs) == len(set(ids[-1])) == len(NAMES[name])


def test_whole_numbers_are_still_a_quantity_too(tmp_path):
    cells = np.arange(ROWS) % 300
    _, features, _ = read(write(tmp_path / "a.csv", n=cells, y=labels()))
    assert list(features) == ["n", "n/bucket", "n/value"]
    np.testing.assert_allclose(features["n"], (cells - cells.mean()) / cells.std(), atol=1e-5)


@pytest.mark.parametrize("name", ["long.csv", "many.csv", "zeros.csv"])
@pytest.mark.slow
def test_a_repeated_value_learns_its_own_weight(tmp_path, name):
    random = np.random.default_rng(0)
    picks = random.integers(len(NAMES[name]), size=4000)
    truth = (random.permutation(len(NAMES[name])) % 2)[picks]
    path = write(tmp_path / name, thing=[NAMES[name][pick] for pick in picks], y=truth)
    assert tables.job(tmp_path / "run", path, epochs=4).run().metrics["auc"] > 0.97


def test_commas_make_a_list_of_ids_unless_they_group_thousands(tmp_path):
    random = np.random.default_rng(0)
    lists = [random.integers(100, 120, random.integers(1, 5)).tolist() for _ in range(ROWS)]
    sums = random.integers(10**8, size=ROWS)
    cells = {"seen": [",".join(map(str, ids)) for ids in lists], "sum": [f"{n:,}" for n in sums]}
    schema, features, _ = read(write(tmp_path / "a.csv", **cells, y=labels()))
    words = np.array(["0", *schema.table.columns[0].vocabulary], int)
    assert [words[ids[ids > 0]].tolist() for ids in features["seen"]] == lists
    assert schema.table.columns[1].mean == pytest.approx(sums.mean())


def test_text_that_is_not_unicode_gets_a_warning_with_a_word_as_read(tmp_path, messages):
    path = save(tmp_path, ("town,y\n" + "Омск,0\nx,1\n" * 9).encode("cp1251"))
    schema, *_ = read(path, encoding="cp1251")
    assert "Омск" in schema.table.columns[0].vocabulary and "encoding" not in messages.text
    read(path)
    assert "Îìñê" in messages.text and "TableSource.encoding" in messages.text


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("spelling", ["data", "data/", "./data/*/*", "data/../data"])
def test_folders_below_the_path_are_columns(tmp_path, monkeypatch, suffix, spelling):
    root = tmp_path / "above=1"
    for town in ("New%20York", "Oslo", "__HIVE_DEFAULT_PARTITION__"):
        write(root / f"data/town={town}/part-0{suffix}", x=np.arange(4) / 3, y=labels(4))
    monkeypatch.chdir(root)
    schema, features, _ = read(spelling)
    assert schema.label_name == "y" and set(schema.raw_features()) == {"x", "town"}
    words = ["", *next(c for c in schema.table.columns if c.name == "town").vocabulary]
    assert [words[i] for i in features["town"][::4]] == ["New York", "Oslo", ""]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_empty_parts_are_skipped(tmp_path, suffix):
    write(tmp_path / f"data/part-0{suffix}", x=np.empty(0), y=np.empty(0, int))
    write(tmp_path / f"data/part-1{suffix}", x=np.arange(4) / 3, y=labels(4))
    (tmp_path / f"data/part-2{suffix}").touch()
    assert read(tmp_path / "data")[2].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("rows", ["1\n", "1" * (9 << 20)], ids=["short", "long"])
def test_a_part_whose_only_row_is_bad_is_not_empty(tmp_path, rows):
    write(tmp_path / "data/0.csv", x=np.arange(4) / 3, y=labels(4))
    save(tmp_path / "data", "x,y\n" + rows, "1.csv")
    with pytest.raises(trainer.DataError, match=r"1\.csv"):
        read(tmp_path / "data")


def test_a_boolean_label_and_vectors(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    path = write(tmp_path / "a.parquet", v=list(vectors), y=vectors[:, 0] > 0)
    schema, features, found = read(path)
    assert schema.classes == ("false", "true") and (found == (vectors[:, 0] > 0)).all()
    np.testing.assert_allclose(features["v"], (vectors - vectors.mean()) / vectors.std(), atol=1e-5)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [([[1, 2]] * 4, "id"), ([[1.5, 2]] * 4, "date"), ([[1.5], [1, 2]] * 2, "vector")],
)
def test_a_type_that_cannot_be_honoured_is_an_error(tmp_path, cells, kind):
    path = write(tmp_path / "a.parquet", v=pa.array(cells), x=np.arange(4), y=labels(4))
    with pytest.raises(trainer.TrainerError, match=r"'v'.*'ignore'"):
        read(path, types={"v": kind})


def test_double_colons_are_read_and_libsvm_is_refused_by_name(tmp_path):
    schema, _, found = read(save(tmp_path, "a::1.5::0\nb::2.5::1\n" * 9, "ratings.dat"))
    assert schema.table.columns[0].vocabulary == ("a", "b") and found.tolist() == [0, 1] * 9
    with pytest.raises(trainer.DataError, match="LIBSVM"):
        read(save(tmp_path, "0 1:0.37 7:-0.5\n1 1:2 7:0.5\n" * 9))


def test_no_row_or_class_changes_unasked(tmp_path, messages):
    schema, _, found = read(save(tmp_path, "w,y\n" + "#a,1.1\nb,1.10\n" * 9 + "#c\n"))
    assert schema.classes == ("1.1", "1.10") and found.tolist() == [0, 1] * 9
    assert "1 skipped as a # remark" in messages.text


@pytest.mark.slow
def test_one_long_list_takes_memory_for_itself_alone(tmp_path):
    cells = ["a|b", "b|c", "c|a|b", "a", "b|a", "c|b"] * 1000
    cells[700] = "|".join("abcd" * 25_000)
    path = write(tmp_path / "a.csv", tags=cells, y=labels(6000))
    tracemalloc.start()
    try:
        tables.job(tmp_path / "run", path, epochs=1).run()
        assert tracemalloc.get_traced_memory()[1] < 400e6
    finally:
        tracemalloc.stop()
    cells[700] = "|".join("abc" * 70_000)
    with pytest.raises(trainer.DataError, match=r"row 701 .* 210,000 values"):
        read(write(tmp_path / "b.csv", tags=cells, y=labels(6000)))


def test_records_may_lack_a_key_and_have_a_float_label(tmp_path):
    rows = [{"x": 1.5, "word": "a", "label": 1.0}, {"x": 2.5, "label": 0.0}, {"word": "b"}] * 3
    path = records.write_records(tmp_path / "a.tfrecord", map(records.example, rows))
    schema, features, found = read_all(trainer.TFRecordSource(path))
    assert schema.task == "binary" and found.tolist() == [1, 0] * 3
    assert features["word"].tolist() == [b"a", b""] * 3


def test_a_date_format_can_be_given_as_a_flag(shell):
    save(shell.folder, "day,y\n" + "01/02/2024,0\n03/04/2024,1\n" * 9)
    flags = ["check", "--gin_file=tabular.gin", "--gin.TRAIN_DATA=table.csv"]
    assert "%d/%m/%Y" in shell.run(*flags, "--gin.TableSource.date_format=%d/%m/%Y").stderr


def test_a_time_after_numbers_is_not_libsvm(tmp_path):
    rows = "".join(f"{n % 2},0.{n},2024-03-01 00:{n}:00\n" for n in range(10, 40))
    assert read(save(tmp_path, rows), label=0)[0].table.columns[2].type == "date"


def test_spellings_that_differ_between_files_are_one_label(tmp_path):
    for name, digits in (("a", 1), ("b", 2)):
        write(
            tmp_path / f"data/{name}.csv", x=range(9), y=[f"{n / 2:.{digits}f}" for n in range(9)]
        )
    assert read(tmp_path / "data")[0].task == "regression"
    assert read(write(tmp_path / "c.csv", x=range(3), y=[0.0, -0.0, 1.0]))[0].classes == ("0", "1")


def test_a_lone_row_with_no_header_and_a_folder_of_later_files_count(tmp_path):
    (tmp_path / "data/z=1").mkdir(parents=True)
    save(tmp_path / "data", "a,x,p\nb,y,q\na,y,p\n" * 6, "a.csv")
    save(tmp_path / "data/z=1", "a,x,p\n")
    schema, _, found = read(tmp_path / "data")
    assert len(found) == 19 and "z" in schema.features


def test_lists_of_floats_that_turn_uneven_late_are_ignored(tmp_path):
    for name, size in (("a", 2), ("b", 1)):
        cells = np.random.default_rng(size).random((4, size)).tolist()
        write(tmp_path / f"data/{name}.parquet", v=cells, x=np.arange(4) / 3, y=labels(4))
    assert list(read(tmp_path / "data")[0].raw_features()) == ["x"]


def test_times_that_seldom_repeat_stay_floats_in_the_export(tmp_path):
    times = 1_700_000_000 + np.random.default_rng(0).integers(10_000, size=ROWS)
    schema, *_ = read(write(tmp_path / "a.csv", at=times, y=labels()))
    assert schema.raw_features()["at"].dtype == "float32"


def test_the_export_reads_whole_numbers_as_files_do(tmp_path):
    spellings = ["48200000006", "4.8200000006e+10", "+48200000006", "48200000007", "-999.0", "-0"]
    words = [*spellings[:2], "4.82E+10", "4.82000000065e+10", "48200000000", "-0.0"]
    path = write(tmp_path / "a.csv", n=spellings * 9, w=words * 9, y=labels(54))
    schema, features, _ = read(path, missing=[-999], types={"w": "category"})
    assert features["n/value"][:5].tolist() == [1, 1, 1, 3, 0]
    assert schema.table.columns[1].vocabulary == ("48200000000", "48200000006", "0", words[3])
    for name, found in encode_tensors(schema, {"n": spellings, "w": words}).items():
        np.testing.assert_array_equal(found, features[name][:6], name)
