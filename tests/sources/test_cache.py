import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from trainer.errors import ConfigError, DataError, PeerLost
from trainer.schema import Feature
from trainer.sources import files
from trainer.sources.cache import directory as cache
from trainer.sources.cache import rows as row_cache
from trainer.sources.cache.rows import open_row_cache
from trainer.sources.chunks import Ragged

NUMBER = {"x": Feature(dtype="int64")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.LOCATION_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def numbers(identity, count=10):
    return open_row_cache(identity, NUMBER, lambda notes: [{"x": np.arange(count)}])


def entries(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("frame", [3, 9000])
def test_every_kind_of_column_reads_back(monkeypatch, paged, frame):
    if paged:
        monkeypatch.setattr(row_cache, "_IN_MEMORY_BYTES", 0)
        monkeypatch.setattr(row_cache, "_BLOCK_BYTES", 1024)
        monkeypatch.setattr(row_cache, "_WINDOW_BLOCKS", 2)
    random = np.random.default_rng(0)
    matrix = random.random((300, 2, 3), np.float32)
    names = np.array([b"n\0" * (i % 7) * (frame // 3) for i in range(300)], object)
    frames = [random.integers(0, 256, (n, frame), np.uint8) for n in random.integers(0, 9, 300)]
    words = [np.array([b"w%d" % i] * (i % 3), object) for i in range(300)]
    columns = {
        "matrix": Feature(dtype="float32", shape=(2, 3)),
        "name": Feature(dtype="string"),
        "frames": Feature(dtype="uint8", shape=(None, frame)),
        "words": Feature(dtype="string", shape=(None,)),
    }

    def ragged(rows):
        return Ragged(np.concatenate(rows), np.array([len(row) for row in rows]))

    def decode(notes):
        notes["skipped"] = 3
        for part in (slice(0, 1), slice(1, 170), slice(170, 300)):
            yield {
                "matrix": matrix[part],
                "name": names[part],
                "frames": ragged(frames[part]),
                "words": ragged(words[part]),
            }

    rows = open_row_cache("kinds", columns, decode)
    assert (len(rows), rows.notes) == (300, {"skipped": 3})
    for size in (1, 1, 5, 400, 30):
        indices = random.integers(0, 300, size)
        found = rows.read(indices)
        np.testing.assert_array_equal(found["matrix"], matrix[indices])
        assert found["name"].tolist() == names[indices].tolist()
        for place, index in enumerate(indices):
            for name, truth, filler in (("frames", frames, 0), ("words", words, b"")):
                length = found[name + "_length"][place]
                np.testing.assert_array_equal(found[name][place, :length], truth[index])
                assert (found[name][place, length:] == filler).all()


def test_an_epoch_in_windows_reads_each_block_once(monkeypatch):
    monkeypatch.setattr(row_cache, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(row_cache, "_BLOCK_BYTES", 800)
    monkeypatch.setattr(row_cache, "_WINDOW_BLOCKS", 10)
    rows, random = numbers("windows", 20_000), np.random.default_rng(0)
    assert (rows.locality().block_rows, rows.locality().window_blocks) == (100, 10)
    windows = random.permutation(np.arange(20_000).reshape(-1, 100)).reshape(-1, 1000)
    order = random.permuted(windows, axis=1).ravel()
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: read.append(preadv(*args)) or read[-1])
    for indices in np.array_split(order, 67):
        np.testing.assert_array_equal(rows.read(indices)["x"], indices)
    assert sum(read) == 20_000 * 8


def test_an_entry_is_reused_until_it_is_damaged(folder):
    numbers("same", 10)
    assert len(numbers("same", 99)) == 10
    os.truncate(entries(folder)[0] / "rows", 8)
    assert len(numbers("same", 99)) == 99


@pytest.mark.slow
def test_a_stalled_builder_is_reported_and_a_killed_one_replaced(folder, monkeypatch):
    script = """
import signal, numpy
from trainer.schema import Feature
from trainer.sources.cache.rows import open_row_cache
def decode(notes):
    yield {"x": numpy.zeros(100_000, "int64")}
    print("building", flush=True)
    signal.pause()
open_row_cache("killed", {"x": Feature(dtype="int64")}, decode)
"""
    monkeypatch.setattr(cache, "_STALL_SECS", 0.2)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as builder:
        try:
            assert builder.stdout.readline() == b"building\n"
            with pytest.raises(PeerLost, match="has written nothing"):
                numbers("killed")
        finally:
            builder.kill()
    assert numbers("killed").read(np.arange(10))["x"].tolist() == list(range(10))
    assert [entry.suffix for entry in entries(folder)] == [""]


def test_a_failed_write_names_the_remedy_and_leaves_nothing(folder):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(ConfigError, match="set TRAINER_CACHE_DIR"):
            numbers("full", 1 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert entries(folder) == []


def test_an_entry_whose_bytes_were_zeroed_is_decoded_again(folder):
    assert len(numbers("same", 99)) == 99
    for path in entries(folder)[0].iterdir():
        if path.name != "manifest.json":
            path.write_bytes(bytes(path.stat().st_size))
    assert numbers("same", 99).read(np.arange(99))["x"].tolist() == list(range(99))


def test_clean_up_removes_only_old_idle_entries(folder):
    numbers("idle", 1)
    in_use = numbers("in use", 2)
    (folder / "thesis").mkdir()
    for entry in entries(folder):
        os.utime(entry, (0, time.time() - 30 * 24 * 3600))
    numbers("new", 3)
    cache.clean(folder)
    assert sorted(p.stat().st_size // 8 for p in folder.glob("*/rows")) == [len(in_use), 3]
    assert (folder / "thesis").exists()


def test_paths_expand_in_a_fixed_order(tmp_path):
    data = tmp_path / "data, [v2]"
    (data / "day=2").mkdir(parents=True)
    for name in ("b.csv", "a.CSV.gz", "day=2/c.csv", "_SUCCESS", ".a.crc", "README"):
        (data / name).write_text("1")
    for name in ("x1", "x2"):
        (tmp_path / name).write_text("1")

    def found(*patterns):
        return [os.path.basename(file.path) for file in files.find(patterns, [".csv"])]

    assert found(str(data)) == ["a.CSV.gz", "b.csv", "c.csv"]
    assert found(f"{tmp_path}/x2, {tmp_path}/x*") == ["x2", "x1"]
    with pytest.raises(DataError, match=r"No data file matches .*Did you mean 'x1'"):
        found(f"{tmp_path}/x1z")
    (tmp_path / "x3").touch()
    assert found(f"{tmp_path}/x*") == ["x1", "x2"]
    with pytest.raises(DataError, match="x3 has no rows"):
        found(f"{tmp_path}/x3")


def test_a_url_is_read_through_tensorflows_file_layer(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"0123456789")
    for pattern in (f"file://{tmp_path}", f"file://{tmp_path}/*.csv"):
        (file,) = files.find([pattern])
        with file.open() as stream:
            stream.seek(-4, os.SEEK_END)
            assert stream.read() == b"6789"
