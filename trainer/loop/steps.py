"""The one step loop. It knows nothing of modes, roles, models or files."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from trainer.base.graphs import RunMetadata
from trainer.errors import TrainerError
from trainer.loop.sessions import Driver
from trainer.updates.base import Updates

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
    trace: RunMetadata | None


class Observer:
    """Periodic work. No call into TensorFlow goes past any observer's `limit`."""

    def limit(self, step: int) -> int | None:
        return None

    def trace(self, step: int) -> RunMetadata | None:
        """A RunMetadata for the next step to fill, if it is to be traced."""
        return None

    def before(self, step: int) -> None:
        """Called when the queue holds the next batch."""

    def after(self, tick: Tick) -> None:
        pass


class Every:
    """Due in `secs`, or once a multiple of `steps` is crossed: async steps are not all seen."""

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
    while (step := updates.step) < (last := end()) and not driver.should_stop():
        began = time.monotonic()
        ready = feeder.wait()
        called = time.monotonic()
        limits = [last, *filter(None, (observer.limit(step) for observer in observers))]
        steps = min(ready, feeder.burst, pace, max(min(limits) - step, 1))
        trace = None
        for observer in observers if steps else ():
            observer.before(step)
            trace = observer.trace(step) if trace is None else trace
        advance = driver.run(functools.partial(updates.advance, steps=steps, trace=trace))
        feeder.consumed(advance.batches)
        if not math.isfinite(advance.loss):
            raise TrainerError(
                f"The loss is {advance.loss} at step {advance.step}. Lower the learning rate, set "
                "the optimizer's clip_norm, or look for NaN in the data. Then run again to resume "
                "from the last checkpoint."
            )
        if advance.batches:
            pace = max(int(advance.batches * _CALL_SECS / (time.monotonic() - called)), 1)
        waits = (called - began, advance.communication_secs)
        tick = Tick(advance.step, advance.batches, advance.loss, *waits, trace)
        for observer in observers:
            observer.after(tick)
