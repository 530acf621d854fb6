"""The one step loop. It knows nothing of modes, roles, models or files."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence

import tensorflow as tf

from trainer.errors import Diverged
from trainer.loop.sessions import Driver
from trainer.updates.base import Updates, Watch

v1 = tf.compat.v1
# Calls are kept this short, so that signals and the progress bar are served promptly.
_CALL_SECS = 0.25


@dataclasses.dataclass(frozen=True)
class Tick:
    """One turn of the loop. `batches` is 0 when this task had nothing to train."""

    step: int
    batches: int
    loss: float
    input_secs: float
    communication_secs: float
    # For each observer whose request the step met.
    answers: Mapping["Observer", tf.compat.v1.train.SessionRunValues]


class Observer:
    """Work that is done between steps. No call into TensorFlow goes past its `limit`."""

    def limit(self, step: int) -> int | None:
        return None

    def is_ready(self, step: int) -> bool:
        """Whether this task may take a step. It waits briefly before it says no."""
        return True

    def request(self, step: int) -> tf.compat.v1.train.SessionRunArgs | None:
        """Asks for tensors of the next step, whose batch is queued. That step then comes alone."""
        return None

    def after(self, tick: Tick) -> None:
        pass


class Every:
    """A timer that is due after `secs`, or once a multiple of `steps` has been crossed."""

    def __init__(self, step: int, steps: int | None, secs: float | None) -> None:
        self._steps, self._secs = steps, secs
        self.restart(step)

    def restart(self, step: int) -> None:
        self.next_step = (step // self._steps + 1) * self._steps if self._steps else None
        self._deadline = time.monotonic() + (self._secs or math.inf)

    def is_due(self, step: int) -> bool:
        return step >= (self.next_step or math.inf) or time.monotonic() >= self._deadline


def train(
    updates: Updates, driver: Driver, observers: Sequence[Observer], end: Callable[[], int]
) -> None:
    """Takes steps until the cluster has reached step `end()`."""
    try:
        _take_steps(updates, driver, observers, end)
    except tf.errors.OpError:
        # A reader's error takes the place of the closed queue that it causes.
        if not updates.feeder.error:
            raise
    if updates.feeder.error:
        raise updates.feeder.error


def _take_steps(
    updates: Updates, driver: Driver, observers: Sequence[Observer], end: Callable[[], int]
) -> None:
    feeder, pace = updates.feeder, 1
    while True:
        step, last = updates.step, end()
        if step >= last or driver.should_stop():
            return
        began = time.monotonic()
        ready = feeder.wait() * all(observer.is_ready(step) for observer in observers)
        called = time.monotonic()
        limits = [last, *filter(None, (observer.limit(step) for observer in observers))]
        steps = min(ready, feeder.burst, pace, max(min(limits) - step, 1))
        replies = {observer: observer.request(step) for observer in observers} if steps else {}
        requests = {observer: asked for observer, asked in replies.items() if asked}
        watch = _watch(requests.values()) if requests else None
        advance = driver.run(
            functools.partial(updates.advance, steps=1 if watch else steps, watch=watch)
        )
        feeder.consumed(advance.batches)
        if not math.isfinite(advance.loss):
            raise Diverged(
                f"The loss is {advance.loss} at step {advance.step}. Lower the learning rate, set "
                "the optimizer's clip_norm, or look for NaN in the data. Then run again to resume "
                "from the last checkpoint. If a file is at fault, `rollback --without` undoes it."
            )
        if advance.batches and not watch:
            pace = max(int(advance.batches * _CALL_SECS / (time.monotonic() - called)), 1)
        waits = (called - began, advance.communication_secs)
        answers = {
            observer: v1.train.SessionRunValues(
                None if asked.fetches is None else values, watch.options, watch.metadata
            )
            for (observer, asked), values in zip(requests.items(), advance.fetched, strict=False)
            if watch
        }
        tick = Tick(advance.step, advance.batches, advance.loss, *waits, answers)
        for observer in observers:
            observer.after(tick)


def _watch(requests: Collection[tf.compat.v1.train.SessionRunArgs]) -> Watch:
    options = v1.RunOptions()
    for asked in requests:
        options.MergeFrom(asked.options or v1.RunOptions())
    fetches: list[object] = [[] if asked.fetches is None else asked.fetches for asked in requests]
    feed = {key: value for asked in requests for key, value in (asked.feed_dict or {}).items()}
    return Watch(fetches, feed, options, v1.RunMetadata())
