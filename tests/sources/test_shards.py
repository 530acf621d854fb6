"""Large data is decoded a shard at a time, and has the same rows as if it were decoded whole."""

import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import trainer
from tests.support import harness, jobs, records, tables
from trainer.sources.bound import BoundSource, describe
from trainer.sources.cache import index as row_index
from trainer.sources.from_files import arranged
from trainer.sources.tables import inference, parquet

ROWS = 1500
NUMBERS = np.arange(ROWS)
CELLS = [
    [str(n), ["Köln", "Bonn", "Ulm"][n % 3] if n > 900 else "Jena", "a|b|c"[: n % 6], "ny"[n % 2]]
    for n in range(ROWS)
]
HEADER = ["row", "town", "tags", "y"]
TABLE = {"types": {"row": "raw"}}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, size in {"FILE": 0, "PIECE": 600, "SHARD": 600}.items():
        monkeypatch.setattr(row_index, f"_LEAST_{name}_BYTES", size)
    monkeypatch.setattr("trainer.base.text._BLOCK_BYTES", 256)
    monkeypatch.setattr(parquet, "HEAD_ROWS", 20)
    monkeypatch.setattr(inference, "_SAMPLE_ROWS", 160)


def text(separator=",", cell=lambda column, value: value, rows=CELLS):
    return tables.text(rows, HEADER, separator, cell)


def write_parquet(folder, labels, group_rows=100):
    columns = dict(zip(HEADER, zip(*CELLS, strict=True), strict=True))
    table = pa.table({**columns, "row": NUMBERS, "y": labels})
    for number, start in enumerate((0, 703)):
        part = table[start : (703, ROWS)[number]]
        pyarrow.parquet.write_table(part, folder / f"{number}.parquet", row_group_size=group_rows)


def assert_same_rows(source, key="row"):
    schema = describe(arranged(source))
    whole, sharded = (BoundSource(arranged(source, index), schema) for index in (False, True))
    assert len(sharded.shards.index.shards) > 3 and sharded.rows == whole.rows
    shuffled = np.random.default_rng(0).permutation(whole.rows)
    expected, found = whole.read(np.arange(whole.rows)), sharded.read(shuffled)
    order = np.argsort(found.features[key])
    for kind, values in zip(expected[:2], found[:2], strict=True):
        for name in kind:
            np.testing.assert_array_equal(values[name][order], kind[name], str(name))
    assert sharded.is_weighted == whole.is_weighted
    return sharded


TEXTS = {
    "plain": text().encode(),
    "a BOM, a title and CRLF": ("Report\n" + text()).replace("\n", "\r\n").encode("utf-8-sig"),
    "quoted line ends": text(cell=lambda c, v: f'"{v}\n,""x"' if c == 1 else v).encode(),
    "Windows-1252 that shows late": text().encode("cp1252"),
    "blank and unlabelled rows": text().replace(",n\n", ",\n\n", 200).encode(),
}


@pytest.mark.parametrize("split", ["train", "eval"])
@pytest.mark.parametrize("kind", TEXTS)
def test_one_text_file_is_cut_between_rows(tmp_path, kind, split):
    assert_same_rows(trainer.TableSource(tables.save(tmp_path, TEXTS[kind]), split=split, **TABLE))


@pytest.mark.parametrize(
    "save",
    [lambda rows: gzip.compress(text(rows=rows).encode()), lambda rows: text("::", rows=rows)],
    ids=["compressed", "a long separator"],
)
def test_files_that_cannot_be_cut_are_pieces(tmp_path, save):
    for number in range(10):
        tables.save(tmp_path, save(CELLS[150 * number : 150 * (number + 1)]), f"{number}.csv")
    assert_same_rows(trainer.TableSource(tmp_path, split="train", **TABLE))


LABELS = {
    "0 and 1": NUMBERS % 2,
    "sorted, with a rare class": np.where(NUMBERS == 690, 9, NUMBERS // 400),
    "some missing": pa.array(NUMBERS % 2, mask=NUMBERS % 7 == 0),
    "names": np.array(["no", "yes", "?"])[NUMBERS % 3],
}


@pytest.mark.parametrize("split", ["train", "eval"])
@pytest.mark.parametrize("keys", [False, True])
@pytest.mark.parametrize("labels", LABELS)
def test_parquet_is_cut_at_row_groups_and_with_keys_only_sampled(tmp_path, labels, keys, split):
    write_parquet(tmp_path, LABELS[labels])
    source = trainer.TableSource(tmp_path, split=split, keys=keys, **TABLE)
    assert assert_same_rows(source).shards.index.is_sampled == keys


def test_keyed_parquet_is_not_decoded_before_it_is_read(tmp_path, monkeypatch):
    write_parquet(tmp_path, NUMBERS % 2)
    batches, read = parquet.ParquetTable._batches, []
    monkeypatch.setattr(
        parquet.ParquetTable,
        "_batches",
        lambda *arguments: (read.append(len(b)) or b for b in batches(*arguments)),
    )
    source = arranged(trainer.TableSource(tmp_path, keys=True))
    assert BoundSource(source, describe(source)).rows == ROWS
    # The sample is read once for the types, and once to measure.
    assert 0 < sum(read) <= 2 * 160 + 20 < ROWS


@pytest.mark.parametrize("late", ["x", "y"])
def test_a_column_that_the_sample_finds_empty_is_read_whole(tmp_path, late):
    columns = {"x": NUMBERS / 7, "never": pa.nulls(ROWS, "float"), "y": NUMBERS % 2}
    columns[late] = pa.array(columns[late], mask=NUMBERS % 100 < 50)
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=100)
    schema = describe(trainer.TableSource(tmp_path, keys=True))
    assert [column.name for column in schema.table.inputs] == ["x"]


@pytest.mark.slow
def test_equal_files_are_held_out_of_after_a_move(tmp_path):
    (tmp_path / "a").mkdir()
    for name in "12":
        tables.save(tmp_path / "a", text(), f"{name}.csv")
    tables.job(tmp_path / "run", tmp_path / "a", epochs=1).run()
    (tmp_path / "a").rename(tmp_path / "b")
    result = tables.job(tmp_path / "run", tmp_path / "b", epochs=2).run()
    assert (result.examples, result.metrics["examples"]) == (2 * 2400, 600)


def test_records_are_cut_around_damage(tmp_path):
    rows = (
        {"row": n, "ids": list(range(n % 4)), "w": 2.0, "label": "ny"[n % 2]} for n in range(ROWS)
    )
    records.write_records(path := tmp_path / "a.tfrecord", map(records.example, rows))
    content = bytearray(path.read_bytes())
    for place in range(1000, len(content), 9001):
        content[place] ^= 255
    path.write_bytes(content)
    source = trainer.TFRecordSource(path, weight="w", max_corrupt_records=50)
    assert ROWS - 30 < assert_same_rows(source).rows < ROWS


def write_arrays(folder, files=32, rows=256):
    folder.mkdir()
    for number, row in enumerate(np.split(np.arange(rows), files)):
        np.savez(folder / f"{number:03}.npz", row=row, x=np.ones((len(row), 2000), "f"), label=row)
    return trainer.NpzSource(folder)


def cache_bytes(folder):
    while True:
        try:
            return sum(path.stat().st_size for path in folder.glob("spool-*/*"))
        except FileNotFoundError:
            pass


def test_data_five_times_the_cache_trains_within_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRAINER_CACHE_GB", "0.0004")
    source, sizes, rename = write_arrays(tmp_path / "data", 64), [], os.rename

    def noted(*paths):
        sizes.append(cache_bytes(tmp_path / "cache"))
        rename(*paths)

    monkeypatch.setattr(os, "rename", noted)
    jobs.train(tmp_path / "run", model=jobs.Tally(), train_data=source, eval_data=source, epochs=2)
    assert set(jobs.times_seen(tmp_path / "run")) == {2}
    assert 200_000 < max(sizes) <= 400_000


@pytest.mark.parametrize(("limit", "words"), [("0.0001", "needs at least"), ("5GB", "a number")])
def test_a_limit_that_cannot_be_kept_is_refused(tmp_path, monkeypatch, limit, words):
    monkeypatch.setenv("TRAINER_CACHE_GB", limit)
    with pytest.raises(trainer.ConfigError, match=f"TRAINER_CACHE_GB is .*{words}"):
        jobs.train(tmp_path / "run", model=jobs.Tally(), train_data=write_arrays(tmp_path / "d", 2))


@pytest.mark.parametrize("thresholds", [(0, 1e9), (1e9, 0)], ids=["sharded", "whole"])
def test_a_run_keeps_the_order_that_it_began_with(tmp_path, monkeypatch, thresholds):
    job = {"model": jobs.Tally(), "train_data": write_arrays(tmp_path / "data")}
    for threshold, goal in zip(thresholds, ({"max_steps": 7}, {"epochs": 1}), strict=True):
        monkeypatch.setattr(row_index, "_LEAST_FILE_BYTES", threshold)
        jobs.train(tmp_path / "run", **job, **goal)
    assert set(jobs.times_seen(tmp_path / "run")) == {1}


@pytest.mark.slow
def test_a_file_sorted_by_class_trains_as_well_as_when_it_is_decoded_whole(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    y = np.arange(6000) // 600
    path = tables.write(tmp_path / "t.csv", x=(y + random.normal(0, 0.1, 6000)).round(2), y=y)
    result = tables.job(tmp_path / "run", path, epochs=1, batch_size=64).run()
    assert harness.read_json(tmp_path / "run/state/parts/0.json")[0]["lanes"]
    monkeypatch.setattr(row_index, "_LEAST_FILE_BYTES", 1e9)
    whole = tables.job(tmp_path / "whole", path, epochs=1, batch_size=64).run()
    assert result.metrics["accuracy"] > max(whole.metrics["accuracy"] - 0.03, 0.8)


@pytest.mark.parametrize(("mode", "ps"), [("async", 1), ("sync", 1), ("allreduce", 0)])
@pytest.mark.slow
def test_four_hosts_each_decode_their_own_rows(shell, mode, ps):
    write_arrays(shell.folder / "data", 256)
    flags = jobs.flags(model="@Tally()", train_data="@NpzSource()", epochs=2, mode=mode)
    tables.save(shell.folder, "import tests.support.small_shards\n", "small.gin")
    flags += ["--gin_file=small.gin", "--gin.NpzSource.files=data"]
    # However late a worker starts, its rows are left to it.
    tables.save(shell.folder, "import trainer.updates.tickets as t; t._PATIENCE_SECS = 99", "p.py")
    flags += ["--gin_file=" + str(tables.save(shell.folder, "import p\n", "patient.gin"))]
    tasks = shell.cluster(4, ps)
    started = [shell.start(*own, *flags, env={"TRAINER_CACHE_DIR": n}) for n, own in tasks.items()]
    for command in started:
        command.wait()
    assert set(jobs.times_seen(shell.train_dir)) == {2}
    for rank in range(4):
        assert 0.2 < cache_bytes(shell.folder / f"worker-{rank}") / (256 * 8016) < 0.4
