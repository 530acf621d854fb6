"""Scores a checkpoint on every row of the evaluation set, in a graph of its own."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from trainer.base.graphs import ConfigProto, Session, without_cluster
from trainer.checkpoints.catalog import Checkpoint
from trainer.errors import ConfigError
from trainer.metrics import Metric
from trainer.model import Context
from trainer.pipeline.batches import Batch, BatchInput, Stamp, row_bytes
from trainer.run.settings import Settings
from trainer.schema import Schema
from trainer.sources import base as sources
from trainer.variables.group import Home
from trainer.variables.inventory import Inventory
from trainer.variables.store import Store, build_on
from trainer.variables.transfer import Restorer

v1 = tf.compat.v1
_READ_BYTES = 8 << 20
_READ_BATCHES = 64
_RESIDENT_BYTES = 32 << 20


class Scorer:
    """With `shards`, the weights are restored onto those devices of the server at `target`.

    Otherwise they are restored here, and a small evaluation set stays in the session.
    """

    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        inventory: Inventory,
        config: ConfigProto,
        *,
        target: str = "",
        device: str = "",
        shards: Sequence[str] = (),
    ) -> None:
        assert settings.eval_data is not None
        self._source = settings.eval_data
        self._schema = schema
        self._rows = sources.bind(self._source, schema)
        self._batch_size = -(-settings.batch_size // settings.accumulation_steps)
        self._target = target
        self._config = config if target else without_cluster(config)
        self._session: Session = None
        self._handles: list[tuple[str, ...]] = []
        self._graph = tf.Graph()
        self._graph.seed = settings.seed
        with self._graph.as_default(), tf.device(device):
            store = Store(inventory.specs, Home("evaluation", shards or [device]))
            self._restorer = Restorer(store)
            self._free = store.free()
            self._input = BatchInput(schema, _READ_BATCHES)
            small = not target and self._rows * row_bytes(schema) <= _RESIDENT_BYTES
            self._resident = self._input.queue.resident() if small else None
            element = self._resident.element if self._resident else self._input.queue.dequeue()
            batch = Batch.of(element)
            context = Context(
                training=False,
                step=self._step_variable(),
                schema=schema,
                run_seed=settings.seed,
                position=batch.stamp.position,
            )
            built, _ = build_on(store.pull(), settings.model, batch, context)
            self._metrics = {**built.metrics, "loss": built.losses}
            self._prepare = v1.tables_initializer()
        self._graph.finalize()

    def score(self, checkpoint: Checkpoint, check: Callable[[], None]) -> dict[str, float]:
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
        return {"loss": scores["loss"], **scores, "examples": self._rows}

    def close(self) -> None:
        session, self._session, self._handles = self._session, None, []
        if session:
            session.close()

    def _step_variable(self) -> tf.Tensor:
        self._step = v1.placeholder(tf.int64, [])
        step = v1.Variable(self._step, name="evaluation/step", collections=[], use_resource=True)
        self._set_step = step.initializer
        return step.read_value()

    def _gather(self, check: Callable[[], None]) -> dict[str, float]:
        gathered: dict[str, list[Sequence[np.ndarray]]] = {
            name: [] for name, metric in self._metrics.items() if isinstance(metric, Metric)
        }
        sums = {name: 0.0 for name in self._metrics if name not in gathered}
        fetches = {n: m.tensors if n in gathered else m for n, m in self._metrics.items()}
        for index, feed in enumerate(self._feeds()):
            check()
            rows = min(self._batch_size, self._rows - index * self._batch_size)
            for name, values in self._session.run(fetches, feed).items():
                if name in gathered:
                    gathered[name].append(values)
                elif len(values) == rows:
                    sums[name] += float(values.sum(dtype=np.float64))
                else:
                    raise ConfigError(
                        f"The model's {name} has {len(values)} values for {rows} examples. "
                        "Return one value for each example."
                    )
        scores = {name: total / self._rows for name, total in sums.items()}
        for name, batches in gathered.items():
            columns = [np.concatenate(column) for column in zip(*batches, strict=True)]
            scores[name] = float(self._metrics[name].function(*columns))
        return {name: scores[name] for name in self._metrics}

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
        batches = math.ceil(_READ_BYTES / (row_bytes(self._schema) * size))
        stride = size * min(batches, _READ_BATCHES)
        for start in range(0, self._rows, stride):
            stop = min(start + stride, self._rows)
            counts = {first: min(size, stop - first) for first in range(start, stop, size)}
            stamps = [Stamp(0, 0, first, count, count) for first, count in counts.items()]
            rows = sources.read_rows(self._source, np.arange(start, stop), self._schema)
            self._input.put(self._session, rows, stamps)
            yield from (None for _ in stamps)
