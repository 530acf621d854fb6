"""File sources and `predict`, against a real S3 server on loopback."""

import csv
import gzip
import io
import itertools
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import trainer
from tests.support import jobs, minio, records, tables
from trainer import storage
from trainer.errors import StorageOutage
from trainer.serving.predict import outputs
from trainer.sources import files
from trainer.sources.identity import identify
from trainer.storage import remote, s3


def downloaded(bucket):
    return sum(each.reply_bytes for each in bucket.proxy.requests)


def test_names_folders_and_globs_match_as_they_do_on_a_disk(bucket, tmp_path):
    names = ["a.csv", "d=1/b.csv.gz", "d=1/_SUCCESS", "d=2/c [1].csv", "_tmp/e.csv", "README"]
    for name in [*names, "d=3/000000_0", "v [2]/f.csv"]:
        bucket.put(f"tree/{name}", b"1")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1")
    bucket.put("tree/empty/", b"")
    patterns = ["@", "@/", "@/d=2/c [1].csv", "@/*.csv", "@/d=?", "@/d*/*.gz", "@/d*/**/*.csv"]
    for pattern in [*patterns, "@/v [2]/*.csv", "@/a.csv,@/d=1", "@/a.csv, @/d=*"]:
        roots = (f"{bucket.url}/tree", str(tmp_path))
        there, here = (files.find([pattern.replace("@", root)], [".csv"]) for root in roots)
        assert [f.folders for f in there] == [f.folders for f in here], pattern
        assert [f.path.removeprefix(roots[0]) for f in there] == [
            f.path.removeprefix(roots[1]) for f in here
        ]
        assert "," in pattern or [f.name for f in there] == [f.name for f in here]
    assert len(files.find([bucket.url], [".csv"])) == 4
    for pattern in (f"{bucket.url}/tree/nothing*", "s3://no-bucket/a*", "s3://no-bucket/a"):
        with pytest.raises(trainer.DataError, match="No data file matches"):
            files.find([pattern])


def test_every_format_reads_as_it_does_from_a_disk(bucket, tmp_path):
    columns = {"x": np.arange(300.0), "label": np.arange(300) % 2}
    np.savez(tmp_path / "a.npz", **columns)
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    records.write_records(tmp_path / "a.tfrecord", map(records.example, rows), "GZIP")
    tables.write(tmp_path / "a.parquet", **columns)
    tables.save(tmp_path, gzip.compress(tables.text().encode()), "a.csv.gz")
    kinds = {"npz": trainer.NpzSource, "tfrecord": trainer.TFRecordSource}
    for path in tmp_path.glob("a.*"):
        kind = kinds.get(path.suffix[1:], trainer.TableSource)
        places = (bucket.put(path.name, path), path)
        found, expected = (records.read_all(kind(place))[1:] for place in places)
        np.testing.assert_equal(found, expected)


@pytest.mark.slow
def test_a_run_continues_with_new_objects_and_predicts_from_one_into_another(bucket, shell):
    shell.environment |= bucket.variables
    job = ["--gin_file=tabular.gin", f"--gin.TRAIN_DATA={bucket.url}/days"]
    job.append("--gin.Trainer.epochs=1")
    bucket.put("days/1.csv", tables.text().encode())
    shell.run(*job)
    second = bucket.put("days/2.csv", tables.text(tables.ROWS[10:]).encode())
    shell.run("launch", "--workers=2", "--ps=1", *job)
    assert [part["rows"] for part in shell.result()["parts"]] == [32, 30]
    answers = shell.run("predict", f"--input={second}").stdout
    assert len(list(csv.DictReader(io.StringIO(answers)))) == 30
    shell.run("predict", f"--input={second}", f"--output={bucket.url}/out/answers.csv")
    assert storage.listdir(f"{bucket.url}/out") == ["answers.csv"]
    assert storage.read_bytes(f"{bucket.url}/out/answers.csv").decode() == answers


@pytest.mark.parametrize("pattern", ["locked.csv", "*.csv", ""])
def test_wrong_keys_are_named(bucket, monkeypatch, tmp_path, pattern):
    bucket.put("locked.csv", b"x,y\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    s3.client.cache_clear()
    with pytest.raises(trainer.DataError, match=r"Cannot read s3://.*signature.*AWS_ACCESS_KEY_ID"):
        jobs.train(tmp_path, train_data=trainer.TableSource(f"{bucket.url}/{pattern}"))


def test_a_bucket_in_another_region_is_found(tmp_path, monkeypatch):
    with minio.running(tmp_path, "eu-west-1") as port:
        minio.point_at(port, monkeypatch, "eu-west-1")
        s3.client().create_bucket(Bucket="far")
        storage.write_text("s3://far/data/a.csv", "x,y\n")
        for pattern in ("s3://far/data/a.csv", "s3://far/data", "s3://far/data/*.csv"):
            minio.point_at(port, monkeypatch, "us-east-1")
            assert [file.size for file in files.find([pattern])] == [4]


def test_a_glob_lists_only_what_begins_as_it_does(bucket):
    for day in ("2023-12-31", "2024-01-01", "2024-01-02"):
        bucket.put(f"logs/dt={day}/a.csv", b"1")
    bucket.proxy.requests.clear()
    assert len(files.find([f"{bucket.url}/logs/dt=2024-*/*.csv"])) == 2
    prefixes = [each.query["prefix"] for each in bucket.proxy.requests if each.method == "GET"]
    assert all(prefix.startswith("logs/dt=2024-") for prefix in prefixes)
    assert len(bucket.proxy.requests) <= 4


def test_a_listing_goes_on_through_its_pages_and_their_failures(bucket):
    paths = [bucket.put(f"many/{number}.csv", b"1") for number in range(7)]
    s3.client().meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    bucket.proxy.faults = itertools.cycle([502, None])
    assert [file.path for file in files.find([f"{bucket.url}/many"])] == paths
    assert storage.listdir(f"{bucket.url}/many") == [os.path.basename(path) for path in paths]


def test_an_object_is_known_by_its_etag(bucket):
    (first,) = files.find([bucket.put("a.csv", b"x,y\n1,0\n")])
    (known,) = identify([first])
    time.sleep(1)
    bucket.put("a.csv", b"x,y\n1,0\n")
    (same,) = files.find([bucket.url])
    bucket.proxy.requests.clear()
    assert identify([same]) == [known] and not bucket.proxy.requests
    # Its size is the same, and most likely its time too.
    (other,) = files.find([bucket.put("a.csv", b"x,y\n2,1\n")])
    assert identify([other])[0].digest != known.digest


def test_two_versions_of_an_object_are_never_mixed(bucket):
    (file,) = files.find([bucket.put("a.bin", b"1" * (1 << 20))])
    with pytest.raises(trainer.DataError, match="another version"), file.open() as stream:
        stream.read(10)
        bucket.put("a.bin", b"2" * (1 << 20))
        stream.read()


@pytest.mark.parametrize("fault", [429, 500, 502, 503, 504, "cut"])
def test_a_failing_store_is_outlasted(bucket, monkeypatch, fault):
    path = bucket.put("a.bin", data := os.urandom(1 << 20))
    bucket.proxy.faults = itertools.cycle([fault, fault, None])
    (file,) = files.find([f"{bucket.url}/*.bin"])
    with file.open() as stream:
        assert stream.read() == data
    monkeypatch.setattr(storage, "OUTAGE_SECS", 0.1)
    bucket.proxy.faults = itertools.repeat(fault)
    with pytest.raises(StorageOutage):
        storage.read_bytes(path)


def parquet_bytes(rows, columns, **options):
    values = np.random.default_rng(0).random((columns, rows))
    table = pa.table({**{f"x{n}": x for n, x in enumerate(values)}, "y": np.arange(rows) % 2})
    sink = io.BytesIO()
    pyarrow.parquet.write_table(table, sink, use_dictionary=False, **options)
    return sink.getvalue()


def test_a_table_is_downloaded_once_in_a_few_large_reads(bucket):
    data = parquet_bytes(50_000, 30, row_group_size=20_000)
    path = bucket.put("a.parquet", data)
    identify(files.find([path]))
    records.read_all(trainer.TableSource(path))
    reads = [each for each in bucket.proxy.requests if each.method == "GET" and not each.query]
    assert len(reads) <= 5 and sum(each.reply_bytes for each in reads) == len(data)


@pytest.mark.parametrize(("columns", "most"), [(None, 1.3), (["x7"], 0.1)])
def test_columns_that_outgrow_the_cache_are_not_downloaded_again_and_again(
    bucket, monkeypatch, columns, most
):
    monkeypatch.setattr(remote, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(remote, "_cache", remote._BlockCache())
    data = parquet_bytes(20_000, 30, data_page_size=2048, write_batch_size=64)
    (file,) = files.find([bucket.put("a.parquet", data)])
    with file.open() as stream:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1024, pre_buffer=False)
        assert sum(map(len, table.iter_batches(500, columns=columns))) == 20_000
    assert downloaded(bucket) < most * len(data)


def test_a_look_at_the_head_of_a_file_downloads_little(bucket):
    (file,) = files.find([bucket.put("a.bin", os.urandom(4 << 20))])
    assert file.head() == file.head() and downloaded(bucket) < 300 << 10


def test_a_large_output_is_uploaded_in_parts_through_failures(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_PART_BYTES", 5 << 20)
    data, path = os.urandom(11 << 20), f"{bucket.url}/out.csv"
    bucket.proxy.faults = itertools.cycle([503, None])
    with outputs.opened(path) as stream:
        for start in range(0, len(data), 3 << 20):
            stream.write(data[start : start + (3 << 20)])
            stream.flush()
        assert sum("partNumber" in each.query for each in bucket.proxy.requests) == 2
    assert storage.read_bytes(path) == data


def test_a_failed_output_leaves_no_upload_and_a_wrong_one_is_refused_at_once(bucket):
    with pytest.raises(KeyboardInterrupt), outputs.opened(f"{bucket.url}/out.csv"):
        raise KeyboardInterrupt
    assert "Uploads" not in s3.client().list_multipart_uploads(Bucket=bucket.name)
    for path in ("s3://no-bucket/out.csv", bucket.url, f"{bucket.url}/folder/"):
        with pytest.raises(trainer.ConfigError, match="Cannot write"), outputs.opened(path):
            pytest.fail("It began to predict.")
