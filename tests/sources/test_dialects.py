"""Every record of a table is read or counted, whichever program wrote it."""

import csv
import json
import random
import re

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import trainer
from tests.support import records, tables
from tests.support.tables import save, values
from trainer.features.tensors import encode_tensors
from trainer.sources import files
from trainer.sources.tables import delimited
from trainer.sources.tables.scanning import open_table
from trainer.sources.tables.table_file import Hints

PIECES = [
    "a",
    "Bo",
    "é",
    "字",
    " x",
    '"',
    '""',
    ",",
    ";",
    "\t",
    "\n",
    "\r\n",
    "\\",
    "'",
    "#",
    "|",
    "7",
]


def random_table(seed, banned):
    """Words that hold anything but the `banned` pieces, numbers, and a label."""
    chance = random.Random(seed)
    allowed = [piece for piece in PIECES if not set(piece) & set(banned)]
    pieces = ["w", *chance.sample(allowed, chance.randint(1, len(allowed)))]
    words = ["".join(chance.choices(pieces, k=chance.randint(1, 4))).strip() for _ in range(12)]
    words = [word for word in words if word and word != "7"] + ["plain", ""]
    rows = range(chance.randint(30, 120))
    columns = {
        "first": [chance.choice(words) for _ in rows],
        "amount": [round(chance.gauss(0, 10 ** chance.randint(0, 3)), 2) for _ in rows],
        "second": [chance.choice(words) for _ in rows],
    }
    names = chance.sample(list(columns), len(columns))
    return {name: columns[name] for name in names} | {"y": [("no", "yes")[n % 2] for n in rows]}


def with_csv(encoding="utf-8", **dialect):
    def write(path, columns):
        with path.open("w", newline="", encoding=encoding) as file:
            csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])

    return write


def with_pandas(method, **options):
    return lambda path, columns: getattr(pd.DataFrame(columns), method)(path, **options)


def with_arrow(**options):
    written = pyarrow.csv.WriteOptions(**options)
    return lambda path, columns: pyarrow.csv.write_csv(pa.table(columns), path, written)


def as_spark(path, columns):
    def cell(value):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if re.search('[",\r\n]', value) else value

    rows = [columns, *zip(*columns.values(), strict=True)]
    save(
        path.parent, "".join(",".join(cell(str(v)) for v in row) + "\n" for row in rows), path.name
    )


# Each writer, and the characters that it cannot write in a way that says what they were.
WRITERS = {
    "csv": (with_csv(), ""),
    "csv, tabs": (with_csv(dialect="excel-tab"), ""),
    "csv, unix": (with_csv(dialect="unix"), ""),
    "csv, text quoted": (with_csv(quoting=csv.QUOTE_NONNUMERIC, delimiter="|"), ""),
    "csv, UTF-16": (with_csv("utf-16", delimiter=";"), ""),
    "csv, spaces": (with_csv(delimiter=" ", quoting=csv.QUOTE_NONNUMERIC), ""),
    "csv, escaped quotes": (with_csv(doublequote=False, escapechar="\\"), "\\"),
    "csv, all escaped": (with_csv(quoting=csv.QUOTE_NONE, escapechar="\\"), "\\"),
    "csv, raw tabs": (with_csv(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None), '\t\r\n"'),
    "pandas": (with_pandas("to_csv"), ""),
    "pandas, German": (with_pandas("to_csv", sep=";", decimal=",", index=False), ""),
    "pandas, gzip": (with_pandas("to_csv", compression="gzip", lineterminator="\r\n"), ""),
    "pandas, JSON": (with_pandas("to_json", orient="records", lines=True), ""),
    "pandas, Parquet": (with_pandas("to_parquet", index=True), ""),
    "arrow": (with_arrow(), ""),
    "arrow, tabs": (with_arrow(delimiter="\t", quoting_style="all_valid"), ""),
    "Spark": (as_spark, "\\"),
}
SEEDS = 4
WORDS = {"types": {"first": "category", "second": "category"}}


@pytest.mark.parametrize("writer", WRITERS)
def test_random_tables_read_back_as_they_were_written(tmp_path, writer):
    write, banned = WRITERS[writer]
    for seed in range(SEEDS):
        columns = random_table(f"{writer} {seed}", banned)
        write(path := tmp_path / f"{seed}.data", columns)
        _, found = values(path, **WORDS)
        assert found.pop("amount") == pytest.approx(columns.pop("amount"), abs=2e-3), path
        assert found == columns, path


def rows_of(path, **options):
    (file,) = files.find([str(path)])
    blocks = open_table(file, Hints(options)).blocks()
    return [row for b in blocks for row in zip(*(c.to_pylist() for c in b.columns), strict=True)]


def titled(titles, rows=200, separator="\t"):
    cells = [[titles.get(n, "plain"), "abcd"[n % 4], str(n % 2)] for n in range(rows)]
    return tables.text(cells, ["title", "word", "y"], separator), [tuple(row) for row in cells]


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize(
    "titles",
    [
        {7: '"Odd One', 150: 'vinyl 12"'},
        {7: '"Odd One', 8: 'vinyl 12"'},
        {0: '"Odd One', 199: 'vinyl 12"'},
        {7: '"Odd One'},
        {7: '"Weird Al" Yankovic', 9: '"Heroes"', 11: "C:\\dir\\"},
    ],
    ids=["far apart", "neighbours", "first and last", "never closed", "part of a value"],
)
def test_quotes_that_are_not_the_writers_are_part_of_their_values(tmp_path, titles, separator):
    text, rows = titled(titles, separator=separator)
    assert rows_of(save(tmp_path, text)) == rows


def test_sparks_backslashes_are_escapes_only_inside_quotes(tmp_path):
    columns = {"path": ["C:\\dir\\", 'disk 3.5"', '\\"a\\", b'], "y": ["0", "1", "0"]}
    as_spark(tmp_path / "a.csv", columns)
    assert rows_of(tmp_path / "a.csv") == list(zip(*columns.values(), strict=True))


def test_a_stray_quote_is_found_in_whichever_block_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited.DelimitedTable, "_block_size", lambda *_: 100)
    text, rows = titled({3: '"Heroes"', 120: '"Odd One', 190: 'vinyl 12"'})
    assert rows_of(save(tmp_path, text)) == rows


def test_among_quoted_cells_a_quote_that_swallows_rows_is_refused_by_its_line(tmp_path):
    text, _ = titled({3: '"Smith, J"', 20: '"Odd One', 50: 'vinyl 12"'}, separator=",")
    with pytest.raises(trainer.DataError, match="line 22, opens a quote that swallows 31 lines"):
        rows_of(path := save(tmp_path, text))
    assert len(rows_of(path, quoting="doubled")) == 170
    text, _ = titled({3: '"Smith, J"', 20: '"Odd One', 50: '"say "hi" now"'}, separator=",")
    found = [title for title, *_ in rows_of(save(tmp_path, text)) if title != "plain"]
    assert found == ["Smith, J", '"Odd One', 'say "hi" now']


def test_every_record_has_an_outcome_and_they_add_up(tmp_path, messages):
    rows = [
        [f"{n}.5", '"two\nlines"' if n < 3 else "w", "" if n < 5 else "ab"[n % 2]]
        for n in range(100)
    ]
    body = tables.text(rows, ["x", "word", "y"])
    path = save(tmp_path, f"Sales report\n{body}\n,,\n# end of part\nx,word,y\n1.5,w,a\n")
    train, held = (trainer.TableSource(path, split=split) for split in ("train", "eval"))
    schema, _, used = records.read_all(train)
    held_out = len(records.read_all(held, schema)[2])
    assert len(used) + held_out == 96
    assert (
        f"105 records: {len(used)} used, {held_out} held out, 1 skipped as a # remark, 1 skipped "
        "as a repeated header, 1 skipped as a title, 1 skipped as empty, 5 skipped with no label. "
        "3 of them span several lines."
    ) in messages.text


def late(cells, separator=";", before="7"):
    """These cells come after any sample of the first rows."""
    rows = [[cell, str(n % 2)] for n, cell in enumerate([before] * 3000 + cells)]
    return tables.text(rows, ["x", "y"], separator)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "_SAMPLE_CHARACTERS", 1000)
    monkeypatch.setattr(delimited.DelimitedTable, "_block_size", lambda *_: 3000)


@pytest.mark.usefixtures("small_blocks")
def test_a_late_cell_settles_the_decimal_mark_or_leaves_it_open(tmp_path):
    found = values(save(tmp_path, late(["1,250"] * 900 + ["0,5"])))[1]
    assert found["x"][-2:] == pytest.approx([1.25, 0.5], abs=1e-4)
    with pytest.raises(trainer.DataError, match=r"'1,250'.*TableSource\.decimal"):
        values(save(tmp_path, late(["1,250"])))


@pytest.mark.usefixtures("small_blocks")
def test_a_late_cell_settles_the_order_of_dates(tmp_path):
    found = values(save(tmp_path, late(["25/02/2024"], before="01/02/2024")))[1]
    assert found["x"][-1] - found["x"][0] == pytest.approx(24, abs=0.01)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("before", "cells", "kind"),
    [
        ("7", ["red", "green"] * 900, "category"),
        ("", ["2024-03-01"] * 9, "date"),
        ("a", ["a|b", "b|c", "c|a", "a|b|c", "c|b"] * 200, "list"),
    ],
)
def test_a_type_is_judged_by_all_rows(tmp_path, before, cells, kind):
    assert values(save(tmp_path, late(cells, before=before)))[0].table.columns[0].type == kind


@pytest.mark.usefixtures("small_blocks")
def test_an_unnamed_last_column_is_kept_if_any_row_has_it(tmp_path):
    text = late([]).replace("\n", ";\n") + "7;1;late\n"
    assert values(save(tmp_path, text), label="y")[1]["column_2"][-2:] == ["", "late"]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("lacking", [0, 1])
def test_a_column_that_one_file_lacks_is_used(tmp_path, suffix, lacking, messages):
    for number in range(3):
        town = {} if number == lacking else {"town": ["Oslo", "Rome"]}
        tables.write(tmp_path / f"data/{number}{suffix}", **town, x=[0.5, 1.5], y=[0, 1])
    _, found = values(tmp_path / "data")
    assert found["town"] == [
        t for n in range(3) for t in (["Oslo", "Rome"], ["", ""])[n == lacking]
    ]
    assert (
        found["y"] == ["0", "1"] * 3 and f"{lacking}{suffix} has no column 'town'" in messages.text
    )


def test_a_key_that_only_late_records_have_is_a_feature(tmp_path):
    rows = [{"x": 1.5, "label": n % 2} for n in range(3000)]
    (tmp_path / "data").mkdir()
    for name, some in (("a", rows), ("b", [*rows, {"x": 1.5, "rare": 7, "label": 0}])):
        records.write_records(tmp_path / f"data/{name}.tfrecord", map(records.example, some))
    assert records.read_all(trainer.TFRecordSource(tmp_path / "data"))[1]["rare"].sum() == 7


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ("x;y\n0,5;a\n2,25;b\n", "x;y\n1,250;a\n", [1.25]),
        ("x;y\n0,5;a\n2,25;b\n", "x;y\n1.250;a\n", [1250]),
        ("x;y\n0,5;a\n2,25;b\n", "x;y\n1,250;a\n0.5;b\n", [1250, 0.5]),
        ("x;y\n0,5;a\n2,25;b\n", "x,y\n1.125,a\n", [1.125]),
        ("x;z;y\n1;0,5;a\n2;2,25;b\n", "x;z;y\n1,250;3;a\n", [1.25]),
        ("x,y\n25/02/1970,a\n26/02/1970,b\n", "x,y\n01/02/1970,a\n", [31]),
        ('x,y\n"A",a\n12",b\n', 'x,y\n"A",a\n', ['"A"']),
        ("red,a\nred,b\nblue,a\nblue,b\n", "blue,a\nred,b\n", ["blue", "red"]),
    ],
)
def test_the_run_settles_what_a_later_file_leaves_open(tmp_path, first, later, expected):
    schema, _ = values(save(tmp_path, first))
    found, *_ = values(save(tmp_path, later, "later.csv"), schema)[1].values()
    assert found == pytest.approx(expected, abs=1e-3)


def test_any_file_of_the_first_part_settles_the_others(tmp_path):
    (folder := tmp_path / "data").mkdir()
    save(folder, "x;day;y\n1,250;01/02/1970;a\n", "1.csv")
    save(folder, "x;day;y\n0,5;25/02/1970;b\n", "2.csv")
    _, found = values(folder)
    assert (found["x"], found["day"]) == (pytest.approx([1.25, 0.5]), pytest.approx([31, 55]))


@pytest.mark.parametrize("end", ["\n", "\r"])
def test_json_lines_below_a_remark_are_no_csv(tmp_path, end, messages):
    lines = [json.dumps({"town": f"t{i % 2}", "x": i / 4, "y": i % 2}) for i in range(6)]
    _, found = values(save(tmp_path, end.join(["// exported today, at noon", *lines]), "a.txt"))
    assert found["town"] == ["t0", "t1"] * 3 and "1 skipped as a # remark" in messages.text
    with pytest.raises(trainer.DataError, match="line 1: it is not a JSON object"):
        values(save(tmp_path, end.join(["```json", *lines]), "b.txt"))


def test_json_lines_lose_no_label_or_value_to_their_form(tmp_path):
    def read(rows, name):
        return values(save(tmp_path, "".join(json.dumps(row) + "\n" for row in rows), name))

    sparse = [{"a": i / 4, "b": i % 3} | ({} if i % 3 else {"y": i % 2}) for i in range(30)]
    assert read(sparse, "sparse.jsonl")[0].label_name == "y"
    with pytest.raises(trainer.DataError, match="'guest' for 'user', which is an object"):
        read([{"user": {"age": 3}, "y": 0}, {"user": "guest", "y": 1}], "mixed.jsonl")
    with pytest.raises(trainer.DataError, match="lines of JSON arrays"):
        read([[0.5, i, i % 2] for i in range(9)], "arrays.jsonl")


def test_a_tar_archive_is_refused_by_name(tmp_path):
    pd.DataFrame({"x": [0.5, 1.5], "y": [0, 1]}).to_csv(tmp_path / "t.tar.gz")
    with pytest.raises(trainer.DataError, match="is a tar archive"):
        values(tmp_path / "t.tar.gz")


def test_a_column_keeps_its_own_decimal_mark_among_columns_that_differ(tmp_path):
    schema, _ = values(save(tmp_path, 'v,x,y\n"1,5",0.123,0\n"2,25",0.5,1\n', "1.csv"))
    _, found = values(save(tmp_path, 'v,x,y\n"1,250",0.5,0\n', "2.csv"), schema)
    assert found["v"] == pytest.approx([1.25])


def test_json_lines_have_nested_and_absent_keys(tmp_path):
    rows = [{"at": {"town": "Oslo", "x": 0.5}, "y": 0}, {"at": {"x": 1.5}, "id": 2**63 + 1, "y": 1}]
    text = "".join(json.dumps(row) + "\r\n" for row in rows)
    _, found = values(save(tmp_path, text.encode("utf-8-sig"), "part-0.json"))
    ids = ["", str(2**63 + 1)]
    assert found == {"at.x": [0.5, 1.5], "at.town": ["Oslo", ""], "id": ids, "y": ["0", "1"]}
    with pytest.raises(trainer.DataError, match="line 3: it is not a JSON object"):
        values(save(tmp_path, text + "{oops\n"))


def test_hive_text_and_zstd(tmp_path):
    text = "a\x02b\x01x, y\x010\nb\x01\\N\x011\n"
    with pa.CompressedOutputStream(str(tmp_path / "000000_0.zst"), "zstd") as file:
        file.write(text.encode())
    found = values(tmp_path)[1]
    assert list(found.values()) == [[["a", "b"], ["b"]], ["x, y", ""], ["0", "1"]]


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda path: pd.DataFrame({"y": [0, 1]}).to_orc(path), "an ORC file"),
        (lambda path: pd.DataFrame({"y": [0, 1]}).to_feather(path), "Feather"),
        (lambda path: pd.DataFrame({"y": [0, 1]}).to_pickle(path), "a pickle"),
        (
            lambda path: pd.DataFrame({"y": [0]}).to_json(path, orient="records"),
            "one JSON document",
        ),
        (lambda path: path.write_bytes(b"Obj\x01\x04\x14avro.codec"), "an Avro file"),
    ],
)
def test_a_format_that_is_not_read_is_refused_by_name(tmp_path, write, name):
    write(tmp_path / "table")
    with pytest.raises(trainer.DataError, match=name):
        values(tmp_path / "table")


@pytest.mark.parametrize("given", ["", "data/dt=1", "data/*/*.parquet"])
@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/x", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_a_table_with_a_log_is_never_read_as_loose_files(tmp_path, log, name, given):
    tables.write(tmp_path / "data/dt=1/part-0.parquet", x=[0.5, 1.5], y=[0, 1])
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    with pytest.raises(
        trainer.DataError, match=f"{tmp_path} is an? {name}|the {name} table {tmp_path}"
    ):
        values(tmp_path / given)


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: frame.to_parquet(path),
        lambda frame, path: frame.to_csv(path),
        lambda frame, path: frame.reset_index().to_csv(path),
        lambda frame, path: frame.rename_axis("Unnamed: 0").reset_index().to_parquet(path),
        lambda frame, path: frame.set_index([frame.index, frame.index]).to_csv(path),
    ],
)
def test_the_index_of_a_data_frame_is_neither_a_feature_nor_the_label(tmp_path, write):
    write(pd.DataFrame({"x": [0.5, 1.5, 1], "y": [0, 1, 0]}, [9, 4, 6]), tmp_path / "a")
    assert list(values(tmp_path / "a")[1]) == ["x", "y"]


def test_a_named_index_is_a_feature(tmp_path):
    frame = pd.DataFrame({"town": ["Oslo", "Rome"], "x": [0.5, 1.5], "y": [0, 1]})
    frame.set_index("town").to_parquet(tmp_path / "a")
    schema, found = values(tmp_path / "a")
    assert schema.label_name == "y" and found["town"] == ["Oslo", "Rome"]


@pytest.mark.parametrize(
    ("others", "missing", "expected"),
    [
        (["NO", "SE", "ZA"], (), "NA"),
        (["EU", "APAC", "LATAM"], (), "NA"),
        (["Oslo", "Rome", "Bern"], (), ""),
        (["NO", "SE", "ZA"], ["NA"], ""),
        (["Oslo", "Rome", "Bern"], {"place": []}, "NA"),
    ],
)
def test_na_is_a_value_where_the_column_shows_it_or_is_told_so(tmp_path, others, missing, expected):
    path = tables.write(tmp_path / "a.csv", place=["NA", *others], n=["NA", 1, 2, 3], y=[0, 1] * 2)
    schema, found = values(path, missing=missing)
    assert found["place"] == [expected, *others] and schema.table.columns[1].mean == 2
    served = encode_tensors(schema, {"place": ["NA"], "n": [0.0]})["place"]
    assert bool(served[0]) == bool(expected)


@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("typed", ["OSLO", "Oslo.", "\uff2fslo"])
def test_a_known_value_typed_another_way_is_named(tmp_path, messages, typed, keys):
    def read(name, towns, schema=None):
        path = tables.write(tmp_path / name, town=towns, y=[0, 1])
        return records.read_all(trainer.TableSource(path, keys=keys), schema)

    schema, known, _ = read("a.csv", ["Oslo", "Rome"])
    assert read("b.csv", [typed, "Bern"], schema)[1]["town"][0] != known["town"][0]
    assert f"{typed!r} in column 'town', which counts as another value than 'Oslo'" in messages.text


@pytest.mark.parametrize("last", ["Total,10,", ",10,", "Grand total:,,"])
def test_a_last_row_that_looks_like_a_total_is_named(tmp_path, messages, last):
    text = "town,x,y\nOslo,1,a\nRome,2,b\nBern,3,a\nGraz,4,b\n"
    values(save(tmp_path, text))
    assert "total" not in messages.text.replace(str(tmp_path), "")
    values(save(tmp_path, f"{text}{last}\n"))
    assert "row 5 of the data, looks like a total" in messages.text


def test_equal_names_are_numbered(tmp_path):
    schema, _ = values(save(tmp_path, "a,a,a_2,a,y\n1,2,3,4,0\n2,3,4,5,1\n"))
    assert [column.name for column in schema.table.columns] == ["a", "a_3", "a_2", "a_4", "y"]


def test_binary_views_are_text(tmp_path):
    path = tables.write(
        tmp_path / "a.parquet", w=pa.array([b"a", b"b"], pa.binary_view()), y=[0, 1]
    )
    assert values(path)[1]["w"] == ["a", "b"]
