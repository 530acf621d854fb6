"""What the master tells TensorBoard while it trains."""

import itertools
import math
import time

import tensorflow as tf

from trainer.base.graphs import Session
from trainer.loop.progress_tracker import ProgressTracker
from trainer.loop.steps import Every, Observer, Tick
from trainer.run.events import Events
from trainer.updates.base import Updates

v1 = tf.compat.v1
_SAMPLES = 8
_FEATURES_SHOWN = 120
_FLUSH_SECS = 2.0
_OWN_TAGS = ("loss", "learning_rate", "examples_per_second", "config")


class SummaryOps:
    """The ops behind the summaries. Build them before the graph is finalized."""

    def __init__(self, updates: Updates) -> None:
        self._step = v1.placeholder(tf.int64, [])
        optimizers = updates.job.settings.optimizers
        # A pattern's own characters would make folders in TensorBoard.
        tags = [f"/{n}_{type(o).__name__}" for n, o in enumerate(optimizers.values())]
        self._optimizers = dict(
            zip(tags if len(tags) > 1 else [""], optimizers.values(), strict=True)
        )
        self._rates = {tag: each.rate_at(self._step) for tag, each in self._optimizers.items()}
        batch = updates.peek_batch()
        self.images, self.rows = [], {}
        with v1.get_default_graph().name_scope(None):
            for name, values in itertools.islice(batch.features.items(), _FEATURES_SHOWN):
                images = _as_images(name, values[:_SAMPLES])
                if images is not None:
                    self.images.append(v1.summary.image(f"input/{name}", images, _SAMPLES, []))
                else:
                    self.rows[name] = values[:_SAMPLES]
        labels = batch.labels if isinstance(batch.labels, dict) else {"label": batch.labels}
        for name, values in {**labels, "weight": batch.weights}.items():
            if values is not None:
                self.rows[f"({name})"] = values[:_SAMPLES]

    def learning_rates(self, session: Session, step: int) -> dict[str, float]:
        given = {tag: optimizer.learning_rate for tag, optimizer in self._optimizers.items()}
        rates = {tag: rate for tag, rate in given.items() if not callable(rate)}
        if len(rates) < len(given):
            rates = session.run(self._rates, {self._step: step})
        return {f"learning_rate{t}": float(r) for t, r in rates.items() if not math.isnan(r)}


class Summaries(Observer):
    """Writes the loss, the speed and the input's health, and once a sample of the input."""

    def __init__(
        self,
        updates: Updates,
        ops: SummaryOps,
        session: Session,
        events: Events,
        tracker: ProgressTracker,
    ) -> None:
        self._updates = updates
        self._ops = ops
        self._session = session
        self._events = events
        self._tracker = tracker
        self._every = Every(updates.step, updates.job.settings.summary_steps, None)
        self._flushes = Every(updates.step, None, _FLUSH_SECS)
        self._sampled = False
        self._begin(updates.step)

    def limit(self, step: int) -> int | None:
        return self._every.next_step

    def request(self, step: int) -> None:
        if self._sampled:
            return
        self._sampled = True
        images, rows = self._session.run([self._ops.images, self._ops.rows])
        for summary in images:
            self._events.summary(step + 1, summary)
        lines = (f"{name}: {' '.join(str(values).split())[:400]}" for name, values in rows.items())
        self._events.text(step + 1, "input/sample", "\n".join(lines))

    def after(self, tick: Tick) -> None:
        feeder = self._updates.feeder
        self._batches += tick.batches
        self._loss += tick.loss * tick.batches
        self._starved += tick.input_secs
        self._fill += tick.batches * max(feeder.ready, 0) / feeder.capacity
        due = self._every.is_due(tick.step) or tick.step >= self._updates.plan.last_step
        if due and self._batches and tick.step > self._step:
            secs = time.monotonic() - self._time
            examples = self._updates.examples(tick.step) - self._examples
            scalars = {
                "loss": self._loss / self._batches,
                **self._ops.learning_rates(self._session, tick.step - 1),
                "examples_per_second": examples / secs,
                "input/queue_fill": self._fill / self._batches,
                "input/wait_fraction": self._starved / secs,
                **{f"faults/{name}": value for name, value in self._tracker.faults().items()},
            }
            self._events.scalars(tick.step, scalars)
            self._every.restart(tick.step)
            self._begin(tick.step)
        if self._flushes.is_due(tick.step):
            self._flushes.restart(tick.step)
            self._events.flush_soon()

    def _begin(self, step: int) -> None:
        self._step, self._time = step, time.monotonic()
        self._examples = self._updates.examples(step)
        self._batches, self._loss, self._starved, self._fill = 0, 0.0, 0.0, 0.0


class ModelSummaries(Observer):
    """Writes the model's own summaries, every `summary_steps` and at the last step."""

    def __init__(self, updates: Updates, events: Events) -> None:
        self._updates = updates
        self._events = events
        self._every = Every(updates.step, updates.job.settings.summary_steps, None)
        self._taken = {*_OWN_TAGS, *(spec.name for spec in updates.job.inventory.specs)}

    def limit(self, step: int) -> int | None:
        due = min(self._every.next_step or 0, self._updates.plan.last_step)
        return max(due - 1, step + 1) if self._updates.summaries else None

    def request(self, step: int) -> tf.compat.v1.train.SessionRunArgs | None:
        is_due = self._every.is_due(step + 1) or step + 1 >= self._updates.plan.last_step
        summaries = self._updates.summaries
        return v1.train.SessionRunArgs(summaries) if is_due and summaries else None

    def after(self, tick: Tick) -> None:
        if self in tick.answers:
            self._every.restart(tick.step)
            for summary in tick.answers[self].results:
                self._events.summary(tick.step, summary, self._taken)


def _as_images(name: str, values: tf.Tensor) -> tf.Tensor | None:
    shape = values.shape[1:]
    if not shape.is_fully_defined() or not (values.dtype.is_floating or values.dtype == tf.uint8):
        return None
    sizes = shape.as_list()
    if len(sizes) == 1 and ("pixel" in name.lower() or "image" in name.lower()):
        side = math.isqrt(sizes[0])
        sizes = [side, side] if side * side == sizes[0] else sizes
    if len(sizes) == 2:
        sizes.append(1)
    if len(sizes) != 3 or sizes[2] not in (1, 3, 4) or not all(sizes):
        return None
    images = tf.reshape(values, [-1, *sizes])
    return images if images.dtype == tf.uint8 else tf.cast(images, tf.float32)
