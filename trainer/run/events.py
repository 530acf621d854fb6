"""Writes TensorBoard event files, with no session.

TensorBoard keeps every file of a run open, and fails at about a thousand. So each writer goes on
with the folder's newest file, whichever process began it. Nothing can be read after half a record,
which a kill may leave. Every write therefore ends in an empty event, and a file that does not end
in one is left as it is.
"""

import contextlib
import os
import re
import struct
import threading
import time
from collections.abc import Container, Iterator, Mapping

import google_crc32c
import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base.graphs import RunMetadata
from trainer.errors import TrainerError

v1 = tf.compat.v1
_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.(\d+)\.trainer")
_BUCKETS = 30
_HEAD_BYTES, _CHECKSUM_BYTES = 12, 4
# Begins the tags of a part's scores, which have the step just before its training.
NEXT_PART = "next_part/"
# The size at which a file is full. A bucket uploads the whole file for each write.
_LOCAL_FILE_BYTES = 256 << 20
_REMOTE_FILE_BYTES = 4 << 20
_REMOTE_FLUSH_SECS = 10.0


class Events(contextlib.AbstractContextManager["Events"]):
    """Collects events, and writes them at each `flush` and on exit.

    It begins by telling readers to forget the earlier events from `first_step` on.
    """

    def __init__(self, folder: str, first_step: int) -> None:
        self._file = _EventFile(folder)
        self._folder = folder
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._closed = False
        self._records: list[bytes] = []
        self._write(step=first_step, session_log=v1.SessionLog(status=v1.SessionLog.START))

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            self.flush()
        except TrainerError:
            # It must not hide the error that ended the block.
            if kind is None:
                raise
        finally:
            self._closed = True

    def flush(self) -> None:
        with self._flushing, storage.writing(self._folder):
            with self._lock:
                records, self._records = self._records, []
            if records and not self._closed:
                self._file.append(b"".join(records))

    def flush_soon(self) -> None:
        """Flushes without holding training up. A bucket is written in a while, by a thread."""
        if storage.is_local(self._folder):
            self.flush()
        elif not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(_REMOTE_FLUSH_SECS, self._flush_quietly)
            self._timer.daemon = True
            self._timer.start()

    def _flush_quietly(self) -> None:
        # The next checkpoint meets the same failure, and reports it.
        with contextlib.suppress(TrainerError):
            self.flush()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        summary = [v1.Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step=step, summary=v1.Summary(value=summary))

    def histograms(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        summary = v1.Summary()
        for tag, array in arrays.items():
            values = array[np.isfinite(array)].astype(np.float64)
            if values.size:
                counts, edges = np.histogram(
                    values, np.linspace(values.min(), values.max(), _BUCKETS + 1)
                )
                histogram = v1.HistogramProto(
                    min=values.min(),
                    max=values.max(),
                    num=values.size,
                    sum=values.sum(),
                    sum_squares=np.square(values).sum(),
                    bucket_limit=edges[1:],
                    bucket=counts,
                )
                summary.value.add(tag=tag, histo=histogram)
        self._write(step=step, summary=summary)

    def text(self, step: int, tag: str, text: str) -> None:
        # Indented, so that Markdown shows it as it is.
        block = "".join(f"    {line}\n" for line in text.splitlines())
        value = v1.Summary.Value(tag=tag, tensor=tf.make_tensor_proto(block))
        value.metadata.plugin_data.plugin_name = "text"
        self._write(step=step, summary=v1.Summary(value=[value]))

    def summary(self, step: int, serialized: bytes, taken: Container[str] = ()) -> None:
        """Adds a summary op's output. A tag that the trainer has `taken` gets the suffix _1."""
        summary = v1.Summary.FromString(serialized)
        for value in summary.value:
            if value.tag in taken:
                value.tag += "_1"
        self._write(step=step, summary=summary)

    def graph(self, graph: tf.Graph) -> None:
        self._write(graph_def=graph.as_graph_def().SerializeToString())

    def trace(self, step: int, run_metadata: RunMetadata) -> None:
        event = v1.Event(step=step)
        event.tagged_run_metadata.tag = f"step {step}"
        event.tagged_run_metadata.run_metadata = run_metadata.SerializeToString()
        self._write(step=step, tagged_run_metadata=event.tagged_run_metadata)

    def _write(self, **fields: object) -> None:
        record = _record(**fields)
        with self._lock:
            self._records.append(record)


def event_files(folder: str) -> list[str]:
    """The names of the trainer's event files in a folder, oldest first."""
    return [name for name in storage.listdir(folder) if _NAME.fullmatch(name)]


def copy_until(source: str, target: str, step: int) -> None:
    """Writes into a new folder the events that another had at a step, when it was saved."""
    file = _EventFile(target)
    for name in event_files(source):
        kept = []
        for data in _records(storage.read_bytes(os.path.join(source, name))):
            event = v1.Event.FromString(data)
            is_of_next = any(value.tag.startswith(NEXT_PART) for value in event.summary.value)
            # A writer begins by naming the step after the one that it goes on from.
            last = step + 1 if event.HasField("session_log") else step
            if is_of_next:
                last = step - 1
            if event.step <= last and event.WhichOneof("what") not in (None, "file_version"):
                kept.append(_framed(data))
        file.append(b"".join(kept))


class _EventFile:
    """A folder's newest event file. Another is begun when that is full, or may be torn."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._limit = _LOCAL_FILE_BYTES if storage.is_local(folder) else _REMOTE_FILE_BYTES
        self._path: str | None = None
        self._size = 0

    def append(self, records: bytes) -> None:
        records += _record()
        with contextlib.suppress(OSError):
            if self._path is None:
                self._resume_newest()
            if self._path and self._size < self._limit:
                storage.append(self._path, records)
                self._size += len(records)
                return
        self._path = None
        path, records = self._next_path(), _record(file_version="brain.Event:2") + records
        storage.write_bytes(path, records, durable=False)
        self._path, self._size = path, len(records)

    def _resume_newest(self) -> None:
        """Chooses the newest file, if its last write is whole."""
        names = event_files(self._folder)
        if names:
            path, ending = os.path.join(self._folder, names[-1]), len(_record())
            size = storage.require_status(path).size
            last = storage.read_bytes(path, max(size - ending, 0))
            if len(last) == ending and last == _framed(last[_HEAD_BYTES:-_CHECKSUM_BYTES]):
                self._path, self._size = path, size

    def _next_path(self) -> str:
        # Readers take files in the order of their names, and hosts' clocks differ.
        matches = filter(None, map(_NAME.fullmatch, event_files(self._folder)))
        stamps = [int(match[1] + match[2]) + 1 for match in matches]
        secs, micros = divmod(max([time.time_ns() // 1000, *stamps]), 10**6)
        return os.path.join(self._folder, f"events.out.tfevents.{secs}.{micros:06d}.trainer")


def _records(content: bytes) -> Iterator[bytes]:
    """Yields the data of each record, up to any that is torn."""
    start = 0
    while start + _HEAD_BYTES <= len(content):
        (length,) = struct.unpack_from("<Q", content, start)
        stop = start + _HEAD_BYTES + length
        data = content[start + _HEAD_BYTES : stop]
        if content[stop : stop + _CHECKSUM_BYTES] != _checksum(data):
            return
        yield data
        start = stop + _CHECKSUM_BYTES


def _record(**fields: object) -> bytes:
    return _framed(v1.Event(wall_time=time.time(), **fields).SerializeToString())


def _framed(data: bytes) -> bytes:
    """A TFRecord: the data's length in 8 bytes and then the data, each with a checksum of 4."""
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
