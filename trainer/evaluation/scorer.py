"""Scores a checkpoint on every row of the evaluation set, in a graph of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.base.graphs import ConfigProto, Session, host_of, without_cluster
from trainer.checkpoints.catalog import Checkpoint
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context
from trainer.pipeline.batches import Batch, BatchInput, Stamp
from trainer.run.settings import Settings
from trainer.sources.bound import BoundSource
from trainer.variables.group import Home
from trainer.variables.inventory import Inventory
from trainer.variables.store import Store, build_on
from trainer.variables.transfer import Restorer

v1 = tf.compat.v1
_READ_BYTES = 8 << 20
_READ_BATCHES = 64
_RESIDENT_BYTES = 32 << 20


class Scores(NamedTuple):
    metrics: dict[str, float]
    # The model's own, serialized, from the first batch.
    summaries: Sequence[bytes] = ()


class Scorer:
    """With `shards`, the weights are restored onto those devices of the server at `target`.

    Otherwise they are restored here, and a small evaluation set stays in the session. The model
    runs on `tower`.
    """

    def __init__(
        self,
        settings: Settings,
        source: BoundSource,
        inventory: Inventory,
        config: ConfigProto,
        tower: str,
        *,
        target: str = "",
        shards: Sequence[str] = (),
    ) -> None:
        self._source, schema = source, source.schema
        self._rows = self._source.rows
        self._batch_size = -(-settings.batch_size // settings.accumulation_steps)
        self._target = target
        self._config = config if target else without_cluster(config)
        self._session: Session = None
        self._handles: list[tuple[str, ...]] = []
        self._graph = tf.Graph()
        self._graph.seed = settings.seed
        with self._graph.as_default(), tf.device(host_of(tower)):
            store = Store(inventory.specs, Home("evaluation", shards or [tower]), {})
            self._restorer = Restorer(store)
            self._free = store.free()
            self._input = BatchInput(self._source, _READ_BATCHES)
            small = not target and self._rows * self._source.row_bytes <= _RESIDENT_BYTES
            self._resident = self._input.queue.resident() if small else None
            element = self._resident.element if self._resident else self._input.queue.dequeue()
            batch = Batch.of(element, schema)
            context = Context(
                training=False,
                step=self._step_variable(),
                schema=schema,
                run_seed=settings.seed,
                position=batch.stamp.position,
            )
            with tf.device(tower):
                built, _ = build_on(store.pull(), settings.model, batch, context, summarize=True)
                self._losses = built.losses
                if built.penalty is not None and getattr(settings.model, "reports_penalty", False):
                    self._losses = tf.cast(self._losses, tf.float32) + built.penalty
            self._metrics = {name: m for name, m in built.metrics.items() if name != "loss"}
            self._summaries, self._weights = built.summaries, batch.weights
            self._prepare = v1.tables_initializer()
        self._graph.finalize()

    def score(self, checkpoint: Checkpoint, check: Callable[[], None]) -> Scores:
        """`check` is called between batches, and may raise to end the evaluation."""
        if self._session is None:
            self._session = v1.Session(self._target, self._graph, self._config)
            self._session.run(self._prepare)
        try:
            self._restorer.restore(self._session, checkpoint.prefix)
            self._session.run(self._set_step, {self._step: checkpoint.position.step})
            scores = self._gather(check)
            self._session.run(self._free)
        except BaseException:
            # The queue may hold batches that were never scored.
            self.close()
            raise
        return scores

    def close(self) -> None:
        session, self._session, self._handles = self._session, None, []
        if session:
            session.close()

    def _step_variable(self) -> tf.Tensor:
        self._step = v1.placeholder(tf.int64, [])
        step = v1.Variable(self._step, name="evaluation/step", collections=[], use_resource=True)
        self._set_step = step.initializer
        return step.read_value()

    def _gather(self, check: Callable[[], None]) -> Scores:
        whole = {name: m for name, m in self._metrics.items() if isinstance(m, Metric)}
        averaged = {name: m for name, m in self._metrics.items() if name not in whole}
        fetches = {"loss": self._losses, **averaged, **{n: m.tensors for n, m in whole.items()}}
        gathered: dict[str, list[Sequence[np.ndarray]]] = {name: [] for name in whole}
        sums, total_weight, summaries = dict.fromkeys(["loss", *averaged], 0.0), 0.0, []
        for index, feed in enumerate(self._feeds()):
            check()
            rows = min(self._batch_size, self._rows - index * self._batch_size)
            extras = [
                [] if index else self._summaries,
                [] if self._weights is None else self._weights,
            ]
            found, (made, weights) = self._session.run([fetches, extras], feed)
            weights = np.ones(rows) if self._weights is None else weights.astype(np.float64)
            summaries += made
            total_weight += weights.sum()
            for name, values in found.items():
                if name in gathered:
                    gathered[name].append(values)
                elif len(values) != rows:
                    raise ConfigError(
                        f"The model's {name} has {len(values)} values for {rows} examples. "
                        "Return one value for each example."
                    )
                else:
                    # The losses have their weights already.
                    weighted = values if name == "loss" else values * weights
                    sums[name] += float(weighted.sum(dtype=np.float64))
        scores = {
            name: sums[name] / total_weight if total_weight else math.nan for name in averaged
        }
        for name, batches in gathered.items():
            columns = [np.concatenate(column) for column in zip(*batches, strict=True)]
            scores[name] = float(whole[name].function(*columns))
        ordered = {name: float(scores[name]) for name in self._metrics}
        return Scores(
            {"loss": sums["loss"] / self._rows, **ordered, "examples": self._rows}, summaries
        )

    def _feeds(self) -> Iterator[dict[tf.Tensor, np.ndarray] | None]:
        """What to feed for each batch in turn."""
        if not self._resident:
            return (None for _ in self._enqueue())
        if not self._handles:
            self._handles = [self._resident.hold(self._session) for _ in self._enqueue()]
        return map(self._resident.feed, self._handles)

    def _enqueue(self) -> Iterator[None]:
        """Yields once for each batch, when that batch is in the queue."""
        size = self._batch_size
        batches = math.ceil(_READ_BYTES / (self._source.row_bytes * size))
        stride = size * min(batches, _READ_BATCHES)
        for start in range(0, self._rows, stride):
            stop = min(start + stride, self._rows)
            counts = {first: min(size, stop - first) for first in range(start, stop, size)}
            stamps = [Stamp(0, 0, first, count, count) for first, count in counts.items()]
            rows = self._source.read(np.arange(start, stop))
            self._input.put(self._session, rows, stamps)
            yield from (None for _ in stamps)
