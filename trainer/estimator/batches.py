"""One worker's input: the batches of its own `input_fn`, by their numbers.

A thread reads them ahead, from the captured graph. Now and then it saves the state of the graph's
iterators, so that a restart goes on from there and need not read from the beginning.
"""

import collections
import contextlib
import hashlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from trainer import storage
from trainer.base import tf_private
from trainer.base.graph_search import upstream
from trainer.base.graphs import Session
from trainer.base.threads import Interrupted
from trainer.errors import DataError, PeerLost, TrainerError, gist
from trainer.sources.dataset_graph import is_random, is_sloppy

v1 = tf.compat.v1
_log = logging.getLogger(__name__)
_LEAST_AHEAD, _MOST_AHEAD, _AHEAD_BYTES = 12, 128, 32 << 20
_STATE_SECS, _STATE_TIME_SHARE = 2.0, 0.02
_POLL_SECS, _CLOSING_SECS, _LONGEST_READ_SECS = 0.05, 2.0, 3600.0
_ITERATORS = ("Iterator", "IteratorV2", "OneShotIterator")
_IN_PYTHON = ("PyFunc", "EagerPyFunc", "GeneratorDataset", "QueueDequeue")
_TRAINED, _IDLE = np.ones((), np.float32), np.zeros((), np.float32)
Batch: TypeAlias = list[np.ndarray]


def from_wire(given: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    """Text passes through Python as one string, and not as an object for each entry."""
    value = tf.io.parse_tensor(given, tf.string) if original.dtype == tf.string else given
    value.set_shape(original.shape)
    return value


class Input:
    """The ops that give a program's batches, and what can be promised of them."""

    def __init__(self, graph: tf.Graph, batch: Sequence[tf.Tensor]) -> None:
        self.graph, self._batch = graph, batch
        ops = upstream(batch)
        self._iterators = [op.outputs[0] for op in graph.get_operations() if _is_own(op, ops)]
        # An iterator may be made from a handle that is only known when the graph runs.
        feeders = [op for op in graph.get_operations() if op.type == "MakeIterator"]
        nodes = [op.node_def for op in upstream([*batch, *feeders])]
        nodes += [node for each in tf_private.called(graph, nodes) for node in each.node_def]
        self.is_in_python = any(node.op.startswith(_IN_PYTHON) for node in nodes)
        self.draws = any(is_random(node) or is_sloppy(node) for node in nodes)
        self.ops = upstream([*batch, *feeders])
        with graph.as_default(), graph.name_scope("trainer_input/"):
            self.tensors = [tf.io.serialize_tensor(t) if t.dtype == tf.string else t for t in batch]
            self.fetches = [*self.tensors, tf.no_op()]
            states = [
                tf.raw_ops.SerializeIterator(resource_handle=each, external_state_policy=1)
                for each in self._iterators
            ]
            self.state = tf.io.serialize_tensor(
                tf.convert_to_tensor([*map(tf.io.serialize_tensor, states)], tf.string)
            )
            self.saved = v1.placeholder(tf.string, [])
            saved = (
                tf.unstack(tf.io.parse_tensor(self.saved, tf.string), len(states)) if states else []
            )
            self.restore = [
                tf.raw_ops.DeserializeIterator(
                    resource_handle=each, serialized=tf.io.parse_tensor(state, tf.variant)
                )
                for each, state in zip(self._iterators, saved, strict=True)
            ]

    def feeds(self, batch: Batch) -> dict[object, object]:
        """Stands in for the input with one of its batches."""
        pairs = list(zip(self._batch, batch, strict=True))
        texts = {t: value for t, value in pairs if t.dtype == tf.string}
        return {**dict(pairs), **{t: _parsed(value.item()) for t, value in texts.items()}}

    def promise(self) -> str:
        """Tells how far the promises about faults hold for it."""
        if not self.tensors:
            return "The input_fn reads no data itself, so no place in it is kept through a kill."
        if self.is_in_python:
            return (
                "The input_fn runs Python code or queues. After a kill each batch is trained once, "
                "and the weights are the same, only if it gives the same batches each time. A "
                "restart reads it again up to its place."
            )
        if self.draws:
            return (
                "After a kill, the input goes on from its place. It draws random numbers or allows "
                "any order, so later batches, and the weights, may differ from an unbroken run's."
            )
        return "After a kill, the input goes on from its place, and each batch is trained once."


def _parsed(serialized: bytes) -> np.ndarray:
    return np.asarray(tf.make_ndarray(TensorProto.FromString(serialized)))


def _is_own(op: tf.Operation, ops: set[tf.Operation]) -> bool:
    return op.type in _ITERATORS and op in ops


class Notes(NamedTuple):
    """What the other tasks may know of a worker's input: a digest of its start, and its length."""

    first: str | None = None
    length: int | None = None

    @staticmethod
    def file(folder: str, rank: int) -> storage.JsonFile:
        return storage.JsonFile(os.path.join(folder, f"{rank}.json"))

    @classmethod
    def read(cls, folder: str, rank: int) -> "Notes":
        return cls(*cls.file(folder, rank).read(patient=False) or ())


class Batches:
    """Serves batches by number, which may go back by two steps of `turns` but must otherwise rise.

    `opened` gives a session in which the input is at its beginning. The `folder` has the notes and
    the saved states of all workers. `asked` is the highest number wanted so far.

    A later call may go on with the same Python stream. So no more than the `most` are read, and of
    such a stream only those that `expect` says will be trained.
    """

    def __init__(
        self,
        source: Input,
        opened: Callable[[], contextlib.AbstractContextManager[Session]],
        folder: str,
        rank: int,
        turns: int,
        most: int,
    ) -> None:
        self._most = most
        self._input, self._opened, self._turns = source, opened, turns
        self._notes_file, self._states = Notes.file(folder, rank), _States(folder, rank)
        self.notes = Notes.read(folder, rank)._replace(length=None)
        self._changed = threading.Condition()
        self._reader: threading.Thread | None = None
        self._held: collections.deque[Batch] = collections.deque()
        # The number of the first that is held, and of the first that may still be wanted.
        self._start = self._floor = self.asked = 0
        self._expected: float = 0
        self._ahead = turns * _LEAST_AHEAD
        self._first: Batch | None = None
        self.latest: Batch | None = None
        self._error: BaseException | None = None
        self._moved = time.monotonic()

    @property
    def available(self) -> int:
        """The number after the last that has been read, or the input's length."""
        return int(min(self._start + len(self._held), self._end))

    def seek(self, number: int, label: int) -> None:
        """Goes on from any batch. `at` knows that one by the `label`, and counts on from there."""
        with self._changed:
            self._shift = number - label
            is_back = number < self._start
            if self._reader and is_back and self._input.is_in_python:
                raise PeerLost.restart("The input_fn runs Python code, so it cannot be rewound.")
            if is_back or not self._reader:
                self._held.clear()
                self._start, self._error, self._moved = 0, None, time.monotonic()
                self._reader = threading.Thread(target=self._read, name="input", daemon=True)
                self._reader.start()
            self.asked, self._floor = number - 1, number
            self._drop()
        self.expect(number)

    def expect(self, number: float) -> None:
        """Learns that every batch up to this one will be trained."""
        if self._input.is_in_python and number > self._expected:
            with self._changed:
                self._expected = number
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            reader, self._reader = self._reader, None
            self._changed.notify_all()
        if reader:
            reader.join(_CLOSING_SECS)

    def end_at(self, length: int) -> None:
        self._note(self.notes._replace(length=min(length, self._end)))  # type: ignore[type-var,arg-type]

    def is_known(self, number: int) -> bool:
        """Whether all up to a batch have been read, or never will be. It waits briefly."""

        def is_known() -> bool:
            return bool(self._error) or min(number + 1, self._end) <= self.available

        with self._changed:
            if self._changed.wait_for(is_known, _POLL_SECS):
                return True
        if time.monotonic() > self._moved + _LONGEST_READ_SECS:
            raise DataError(
                f"The input_fn has given no batch for {_LONGEST_READ_SECS:g} s. Check what it "
                "waits for, then run again to resume."
            )
        return False

    def check(self, number: int) -> None:
        """Raises the input's error, if it came in place of this batch or an earlier one."""
        if self._error and self.available <= number and self.available < self._end:
            cause = getattr(self._error, "message", repr(self._error))
            raise DataError(
                f"The input_fn failed at batch {self.available:,}: {gist(cause)} Repair the data "
                "or the function, then run again to resume."
            ) from self._error

    def at(self, label: np.ndarray) -> Batch:
        """A batch and its weight. Past the input's end, that is the first batch with no weight."""
        with self._changed:
            wanted = int(label) + self._shift
            self.asked = max(self.asked, wanted)
            self._floor = max(self._floor, wanted - 2 * self._turns + 1)
            self._drop()
            if self._start <= wanted < self.available:
                batch = self._held[wanted - self._start]
                self.latest = batch if wanted == self.asked else self.latest
                return [*batch, _TRAINED]
            if wanted < self._end or self._first is None:
                raise Interrupted(f"Batch {wanted} of the input is not at hand.")
            return [*self._first, _IDLE]

    @property
    def _end(self) -> float:
        return math.inf if self.notes.length is None else self.notes.length

    def _drop(self) -> None:
        while self._held and self._start < self._floor:
            self._held.popleft()
            self._start += 1
        # Each waking of the reader costs the step some time, so it reads several batches at once.
        if len(self._held) <= self._ahead // 2:
            self._changed.notify_all()

    def _note(self, notes: Notes) -> None:
        # The other tasks can read them by the time that this one acts on them.
        self._notes_file.write(list(notes), durable=False)
        self.notes = notes

    def _is_current(self) -> bool:
        return self._reader is threading.current_thread()

    def _read(self) -> None:
        position = 0
        try:
            with self._opened() as session:
                take = tf_private.make_callable(session, self._input.fetches, [])
                while self._is_current() and position < self._most:
                    batch = take()
                    if not position:
                        position = self._begin(session, batch)
                        if position:
                            continue
                    position += 1
                    self._hold(batch, position)
                    self._states.save_if_due(session, self._input, position)
        except tf.errors.OutOfRangeError:
            pass
        except BaseException as error:
            self._error = error if self._is_current() else self._error
        if self._is_current() and not self._error:
            try:
                self.end_at(position)
            except (OSError, TrainerError) as error:
                self._error = error
        with self._changed:
            self._changed.notify_all()

    def _begin(self, session: Session, first: Batch) -> int:
        """Restores the latest state that is not past the batch wanted, and returns its place."""
        self._first, digest = first, _digest(first)
        size = sum(len(a.item()) if a.dtype == object else a.nbytes for a in map(np.asarray, first))
        self._ahead = self._turns * min(
            max(_AHEAD_BYTES // max(size, 1), _LEAST_AHEAD), _MOST_AHEAD
        )
        if self.notes.first not in (None, digest):
            _log.warning(
                "The input_fn begins with another batch than before the restart. It goes on from "
                "batch %s of what it gives now, so rows may be left out or repeated.",
                f"{self._floor:,}",
            )
            self._states.clear()
        self._note(self.notes._replace(first=digest))
        position = self._states.restore(session, self._input, self._floor)
        with self._changed:
            self._start = position if self._is_current() else self._start
        return position

    def _hold(self, batch: Batch, position: int) -> None:
        """Adds the batch before a position, and waits until there is room for more."""
        with self._changed:
            if self._is_current():
                self._held.append(batch)
                self._drop()
                self._changed.notify_all()
            if len(self._held) >= self._ahead:
                half = self._ahead // 2
                self._changed.wait_for(lambda: len(self._held) <= half or not self._is_current())
            if self._input.is_in_python and position < self._most:
                self._changed.wait_for(lambda: position <= self._expected or not self._is_current())
            self._moved = time.monotonic()


class _States:
    """One worker's saved iterators, by how many batches they had given. Old ones are thinned."""

    def __init__(self, folder: str, rank: int) -> None:
        self._folder = os.path.join(folder, str(rank))
        self._due = time.monotonic() + _STATE_SECS

    def save_if_due(self, session: Session, source: Input, position: int) -> None:
        began = time.monotonic()
        if began < self._due:
            return
        self._due = math.inf
        with contextlib.suppress(tf.errors.OpError):
            # An iterator's state leaves out that of any Python code.
            if source.restore and not source.is_in_python:
                storage.write_bytes(self._path(position), session.run(source.state), durable=False)
                self._thin(position)
                secs = time.monotonic() - began
                self._due = began + max(secs / _STATE_TIME_SHARE, _STATE_SECS)

    def restore(self, session: Session, source: Input, most: int) -> int:
        """Returns the position that the input is then at, or 0 if it has stayed as it was."""
        for position in (each for each in self._positions()[::-1] if each <= most):
            with contextlib.suppress(tf.errors.OpError, OSError):
                session.run(
                    source.restore, {source.saved: storage.read_bytes(self._path(position))}
                )
                return position
        return 0

    def clear(self) -> None:
        storage.remove(self._folder)

    def _thin(self, newest: int) -> None:
        """Leaves no gap that is longer than the way from its end to the newest."""
        kept = [each for each in self._positions() if each <= newest]
        for index in range(len(kept) - 2, 0, -1):
            if kept[index + 1] - kept[index - 1] <= newest - kept[index + 1]:
                storage.remove(self._path(kept.pop(index)))

    def _positions(self) -> list[int]:
        return sorted(map(int, filter(str.isdecimal, storage.listdir(self._folder))))

    def _path(self, position: int) -> str:
        return os.path.join(self._folder, str(position))


def _digest(batch: Batch) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for array in map(np.asarray, batch):
        digest.update(array.item() if array.dtype == object else array.tobytes())
    return digest.hexdigest()
