"""Writes TensorBoard event files, with no session and no thread of its own."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Container, Mapping

import numpy as np
import tensorflow as tf

from trainer import storage
from trainer.base.graphs import RunMetadata
from trainer.storage import fence, links
from trainer.storage.file_systems import file_layer

v1 = tf.compat.v1
_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.(\d+)\.trainer")
_BUCKETS = 30


class Events(contextlib.AbstractContextManager["Events"]):
    """A new file, which tells readers to forget what older files hold from `first_step` on."""

    def __init__(self, folder: str, first_step: int) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._closed = False
        self._file: tf.io.TFRecordWriter | None = None
        self._write(step=first_step, session_log=v1.SessionLog(status=v1.SessionLog.START))

    def __exit__(self, *exception: object) -> None:
        with self._lock, contextlib.suppress(tf.errors.OpError):
            self._closed = True
            if self._file:
                self._file.close()

    def flush(self) -> None:
        fence.passage(os.path.join(self._folder, ""))
        self._use(lambda file: file.flush())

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
        """A tag that the trainer has `taken` gets a suffix, as TensorFlow gives a repeated name."""
        summary = v1.Summary.FromString(serialized)
        for value in summary.value:
            value.tag += "_1" * (value.tag in taken)
        self._write(step=step, summary=summary)

    def graph(self, graph: tf.Graph) -> None:
        self._write(graph_def=graph.as_graph_def().SerializeToString())

    def trace(self, step: int, run_metadata: RunMetadata) -> None:
        event = v1.Event(step=step)
        event.tagged_run_metadata.tag = f"step {step}"
        event.tagged_run_metadata.run_metadata = run_metadata.SerializeToString()
        self._write(step=step, tagged_run_metadata=event.tagged_run_metadata)

    def _write(self, **fields: object) -> None:
        record = v1.Event(wall_time=time.time(), **fields).SerializeToString()
        self._use(lambda file: file.write(record))

    def _use(self, action: Callable[[tf.io.TFRecordWriter], None]) -> None:
        def attempt() -> None:
            # After an error the file may end in half a record, so the next attempt begins another.
            file, self._file = self._file, None
            with file_layer():
                action(file := file or self._open())
            self._file = file

        with self._lock, storage.writing(self._folder):
            if not self._closed:
                storage.retried(self._folder, attempt)

    def _open(self) -> tf.io.TFRecordWriter:
        # Readers take files in the order of their names, and hosts' clocks differ.
        found = filter(None, map(_NAME.fullmatch, storage.listdir(self._folder)))
        stamps = [int(match[1] + match[2]) + 1 for match in found]
        secs, micros = divmod(max([time.time_ns() // 1000, *stamps]), 10**6)
        storage.makedirs(self._folder)
        name = f"events.out.tfevents.{secs}.{micros:06d}.trainer"
        file = tf.io.TFRecordWriter(os.path.join(links.plain(self._folder), name))
        file.write(
            v1.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
        )
        return file
