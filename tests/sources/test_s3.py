"""File sources and `predict`, against a real S3 server on loopback."""

import csv
import gzip
import io
import os
import shutil
import socket
import subprocess

import numpy as np
import pytest
from pyarrow import fs

import trainer
from tests.support import harness, jobs, records, tables
from trainer.launchers.children import reserve_port
from trainer.sources import files
from trainer.storage import s3

KEYS = {"AWS_ACCESS_KEY_ID": "trainer", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Without all of these variables, the client would ask a cloud's metadata address."""
    if not shutil.which("minio"):
        pytest.skip("it needs minio: see .ci/install-system")
    folder = tmp_path_factory.mktemp("minio")
    with reserve_port() as held, pytest.MonkeyPatch.context() as patch:
        address = ("127.0.0.1", held.getsockname()[1])
        variables = {**KEYS, "AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1"}
        variables["AWS_ENDPOINT_URL"] = "http://{}:{}".format(*address)
        for name, value in variables.items():
            patch.setenv(name, value)
        own = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
        own |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
        command = [
            "minio",
            "server",
            "--quiet",
            "--address={}:{}".format(*address),
            folder / "data",
        ]
        with subprocess.Popen(command, env=os.environ | own, stdout=subprocess.DEVNULL) as process:
            try:
                harness.wait_until(lambda: _listens(address))
                endpoint = variables["AWS_ENDPOINT_URL"]
                client = fs.S3FileSystem(
                    endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
                )
                harness.wait_until(lambda: _has_bucket(client))
                yield client, variables
            finally:
                process.kill()


def _listens(address):
    with socket.socket() as probe:
        return not probe.connect_ex(address)


def _has_bucket(client):
    try:
        client.create_dir("bucket")
    except OSError:
        return False
    return True


@pytest.fixture
def put(server):
    def put(key, content):
        with server[0].open_output_stream(f"bucket/{key}", compression=None) as stream:
            stream.write(content if isinstance(content, bytes) else content.read_bytes())
        return f"s3://bucket/{key}"

    return put


def test_names_folders_and_globs_match_as_they_do_on_a_disk(put, tmp_path):
    for name in ("a.csv", "d=1/b.csv.gz", "d=1/_SUCCESS", "d=2/c [1].csv", "_tmp/e.csv", "README"):
        put(f"tree/{name}", b"1")
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("1")
    for pattern in ("", "/", "/d=2/c [1].csv", "/*.csv", "/d=?", "/d*/*.gz", "/d*/**/*.csv"):
        there, here = (
            files.find([f"{r}{pattern}"], [".csv"]) for r in ("s3://bucket/tree", tmp_path)
        )
        assert [(f.name, f.folders) for f in there] == [(f.name, f.folders) for f in here], pattern
    with pytest.raises(trainer.DataError, match="No data file matches"):
        files.find(["s3://bucket/tree/nothing*"])


def test_every_format_reads_as_it_does_from_a_disk(put, tmp_path):
    columns = {"x": np.arange(300.0), "label": np.arange(300) % 2}
    np.savez(tmp_path / "a.npz", **columns)
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    records.write_records(tmp_path / "a.tfrecord", map(records.example, rows), "GZIP")
    tables.write(tmp_path / "a.parquet", **columns)
    tables.save(tmp_path, gzip.compress(tables.text().encode()), "a.csv.gz")
    kinds = {"npz": trainer.NpzSource, "tfrecord": trainer.TFRecordSource}
    for path in tmp_path.glob("a.*"):
        kind = kinds.get(path.suffix[1:], trainer.TableSource)
        found, expected = (records.read_all(kind(p))[1:] for p in (put(path.name, path), path))
        np.testing.assert_equal(found, expected)


@pytest.mark.slow
def test_a_run_continues_with_new_objects_and_predicts_from_one(server, put, shell):
    shell.environment |= server[1]
    job = ["--gin_file=tabular.gin", "--gin.TRAIN_DATA=s3://bucket/days", "--gin.Trainer.epochs=1"]
    put("days/1.csv", tables.text().encode())
    shell.run(*job)
    second = put("days/2.csv", tables.text(tables.ROWS[10:]).encode())
    shell.run("launch", "--workers=2", "--ps=1", *job)
    assert [part["rows"] for part in shell.result()["parts"]] == [32, 24]
    answers = shell.run("predict", f"--input={second}").stdout
    assert len(list(csv.DictReader(io.StringIO(answers)))) == 30


def test_wrong_keys_are_named(put, monkeypatch, tmp_path):
    path = put("locked.csv", b"x,y\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    monkeypatch.setattr(s3, "_connect", s3._connect.__wrapped__)
    with pytest.raises(trainer.DataError, match=r"Cannot read s3://.*AWS_ACCESS_KEY_ID"):
        jobs.train(tmp_path, train_data=trainer.TableSource(path))
