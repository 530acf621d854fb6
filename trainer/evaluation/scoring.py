"""Scores the weights in a store on every row of a source."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base.graphs import Session, scratch_variable
from trainer.diagnostics.data import sample_rows
from trainer.evaluation.tally import Tally
from trainer.metrics import Metric
from trainer.model import CompiledModel, Context
from trainer.pipeline.batches import Batch, BatchInput, Stamp
from trainer.run.settings import Settings
from trainer.sources.bound import BoundSource
from trainer.tracing.determinism import DeterminismPass
from trainer.variables.store import Store, build_on

_READ_BYTES = 8 << 20
_READ_BATCHES = 64
_SAMPLE_ROWS = 4096


class Scores(NamedTuple):
    metrics: dict[str, float]
    # The model's own, serialized, from the first batch.
    summaries: Sequence[bytes] = ()


class Scoring:
    """Adds the model to the default graph, on `tower`, for sources that are `like` one.

    Rows that are `resident` are read once, and stay in the session. After an error the queue may
    hold batches that were never scored, so the session must be closed.
    """

    def __init__(
        self, settings: Settings, like: BoundSource, store: Store, tower: str, *, resident: bool
    ) -> None:
        self._batch_size = -(-settings.batch_size // settings.accumulation_steps)
        self._is_compiled = isinstance(settings.model, CompiledModel)
        self._slices = settings.slices
        self._input = BatchInput(like, _READ_BATCHES)
        self._resident = self._input.queue.resident() if resident else None
        self._handles: tuple[Session, list[tuple[str, ...]]] = None, []
        element = self._resident.element if self._resident else self._input.queue.dequeue()
        batch = Batch.of(element, like.schema)
        step = scratch_variable((), tf.int64, "evaluation/step")
        self._step = tf.compat.v1.placeholder(tf.int64, [])
        self._set_step = step.assign(self._step, read_value=False)
        context = Context(
            training=False,
            step=step.read_value(),
            schema=like.schema,
            run_seed=settings.seed,
            position=batch.stamp.position,
        )
        with tf.device(tower):
            determinism = DeterminismPass()
            built, _ = build_on(store.pull(), settings.model, batch, context, summarize=True)
            determinism.apply(built.results(), context.seed)
            losses = built.losses
            if built.penalty is not None and self._is_compiled:
                losses = tf.cast(losses, tf.float32) + built.penalty
        self._fetches: dict[str, list[tf.Tensor]] = {}
        self._metrics: dict[str, Metric | None] = {}
        own = {name: metric for name, metric in built.metrics.items() if name != "loss"}
        for name, metric in {"loss": losses, **own}.items():
            is_mean = not isinstance(metric, Metric)
            self._fetches[name] = [metric] if is_mean else metric.tensors
            self._metrics[name] = None if is_mean else metric
        self._summaries, self._weights = built.summaries, batch.weights

    def score(
        self, session: Session, source: BoundSource, step: int, check: Callable[[], None]
    ) -> Scores:
        """Scores every row. `check` is called between batches, and may raise."""
        session.run(self._set_step, {self._step: step})
        tally = Tally(source, self._metrics, mean_over_rows=self._is_compiled)
        summaries = []
        for index, feed in enumerate(self._feeds(session, source)):
            check()
            rows = min(self._batch_size, source.rows - index * self._batch_size)
            extras = [
                [] if index else self._summaries,
                [] if self._weights is None else self._weights,
            ]
            found, (made, weights) = session.run([self._fetches, extras], feed)
            tally.add(found, np.ones(rows, np.float32) if self._weights is None else weights)
            summaries += made
        return Scores(tally.scores(self._slices), summaries)

    def sample(
        self, session: Session, source: BoundSource, step: int, check: Callable[[], None]
    ) -> dict[str, float]:
        """Gives the loss on a few thousand of the rows, which must not be resident."""
        session.run(self._set_step, {self._step: step})
        total = weight = count = 0.0
        for rows in sample_rows(source, _SAMPLE_ROWS, few_shards=True):
            size = len(next(iter(rows.features.values())))
            for start in range(0, size, self._batch_size):
                check()
                batch = rows.slice(start, start + self._batch_size)
                own = min(self._batch_size, size - start)
                self._input.put(session, batch, [Stamp(0, 0, start, own, own)])
                total += session.run(self._fetches["loss"][0]).sum(dtype=np.float64)
            count += size
            weight += size if rows.weights is None or self._is_compiled else rows.weights.sum()
        return {"loss": float(total / weight) if weight else math.nan, "examples": int(count)}

    def _feeds(
        self, session: Session, source: BoundSource
    ) -> Iterator[dict[tf.Tensor, np.ndarray] | None]:
        """What to feed for each batch in turn."""
        if not self._resident:
            return (None for _ in self._enqueue(session, source))
        if self._handles[0] is not session:
            held = [self._resident.hold(session) for _ in self._enqueue(session, source)]
            self._handles = session, held
        return map(self._resident.feed, self._handles[1])

    def _enqueue(self, session: Session, source: BoundSource) -> Iterator[None]:
        """Yields once for each batch, when that batch is in the queue."""
        size = self._batch_size
        batches = math.ceil(_READ_BYTES / (source.row_bytes * size))
        stride = size * min(batches, _READ_BATCHES)
        for start in range(0, source.rows, stride):
            stop = min(start + stride, source.rows)
            counts = {first: min(size, stop - first) for first in range(start, stop, size)}
            stamps = [Stamp(0, 0, first, count, count) for first, count in counts.items()]
            rows = source.read(np.arange(start, stop))
            self._input.put(session, rows, stamps)
            yield from (None for _ in stamps)
