"""The master's record of speed and of what faults cost, carried across its restarts."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from trainer import storage
from trainer.coordination.heartbeat import period_secs, read_beats
from trainer.loop.steps import Observer, Tick
from trainer.result import Result
from trainer.run.directory import RunDir, StateFile
from trainer.run.progress import Display, Progress
from trainer.updates.base import Updates

_RATE_SECS = 2.0
_COUNT_SECS = 5.0
_STALL_FACTOR = 10


class ProgressTracker:
    """Keeps state/progress.json up to date, and shows it.

    A pause longer than `longest_gap` is taken for a new submission, and not for a fault.
    """

    def __init__(self, run_dir: RunDir, started: float, longest_gap: float) -> None:
        self._run_dir = run_dir
        self.progress = progress = Progress.read(run_dir) or Progress()
        waited = time.time() - started
        if progress.interrupted:
            gap = storage.age(run_dir.state(StateFile.PROGRESS).path)
            waited = gap if gap < longest_gap else waited
        self._origin = time.monotonic() - progress.elapsed_secs - max(waited, 0)
        progress.interrupted, progress.loss, progress.parts_left = True, None, []
        self._display = Display()
        self._written = self._counted = 0.0
        self._idle_since: float | None = None
        self._lock = threading.Lock()

    def resume(self, step: int, last_step: int, examples: int, reached: int = 0) -> float:
        """Returns the seconds of training that are lost. Others may have `reached` further."""
        progress = self.progress
        lost = max(max(progress.step, reached) - step, 0)
        step_secs = progress.kept_secs / max(progress.step, 1)
        progress.steps_redone += lost
        progress.kept_secs = step_secs * step
        progress.step, progress.last_step, progress.examples = step, last_step, examples
        self._counted = 0.0
        return lost * step_secs

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        self._display.close()
        self.progress.steps_per_second, self._idle_since = 0.0, time.monotonic()
        try:
            yield
        finally:
            self._count_idle(None)

    def faults(self) -> dict[str, float]:
        names = ("restarts", "steps_redone", "goodput")
        return {name: getattr(self.progress, name) for name in names}

    def publish(self) -> None:
        if time.monotonic() - self._written > period_secs(self._run_dir):
            self._write()
            if not self._idle_since:
                self._display.show(self.progress)

    def close(self, *, interrupted: bool) -> None:
        self._display.close()
        progress = self.progress
        progress.interrupted, self._counted = interrupted, 0.0
        progress.unsaved_secs = progress.lag_secs = 0.0
        self._write()

    def result(self, metrics: Mapping[str, float], chosen_step: int | None) -> Result:
        self.close(interrupted=True)
        progress = self.progress
        steady = progress.steady_secs and progress.steady_examples / progress.steady_secs
        return Result(
            step=progress.step,
            examples=progress.examples,
            metrics=metrics,
            examples_per_second=steady or progress.examples_per_second,
            restarts=progress.restarts,
            steps_redone=progress.steps_redone,
            goodput=progress.goodput,
            limited_by=max(progress.secs, key=progress.secs.__getitem__, default=""),
            chosen_step=chosen_step,
        )

    def _count_idle(self, goes_on_from: float | None) -> None:
        with self._lock:
            if self._idle_since:
                secs, self._idle_since = time.monotonic() - self._idle_since, goes_on_from
                self._origin += secs
                self.progress.idle_secs += secs

    def _write(self) -> None:
        progress = self.progress
        self._written = now = time.monotonic()
        self._count_idle(now)
        progress.elapsed_secs, progress.time = now - self._origin, time.time()
        # A full disk is reported by the checkpoint that meets it.
        with contextlib.suppress(OSError):
            if now - self._counted > _COUNT_SECS:
                self._counted = now
                progress.restarts = sum(beat.restarts for beat in read_beats(self._run_dir))
            progress.write(self._run_dir)


class Meter(Observer):
    """Enters one generation's steps in the run's progress.

    The steady state leaves out the first call, in which TensorFlow optimises the graph, the time
    until `everyone_trains`, and evaluations.
    """

    def __init__(
        self, tracker: ProgressTracker, updates: Updates, everyone_trains: Callable[[], bool]
    ) -> None:
        self._progress = tracker.progress
        self._updates = updates
        self._everyone_trains = everyone_trains
        self._warm = self._steady = False
        self._time = self._moved = time.monotonic()
        self._counted = self._progress.examples
        self._step_secs = math.inf
        self._lock = threading.Lock()
        self._lately = (self._time, self._progress.step, self._progress.examples)

    def after(self, tick: Tick) -> None:
        progress, now = self._progress, time.monotonic()
        secs, self._time = now - self._time, now
        examples = self._updates.examples(tick.step)
        self.count(tick.step)
        if self._steady:
            progress.steady_secs += secs
            progress.steady_examples += examples - self._counted
            waits = {"input": tick.input_secs, "communication": tick.communication_secs}
            for name, spent in {**waits, "compute": secs - sum(waits.values())}.items():
                progress.secs[name] = progress.secs.get(name, 0.0) + spent
        elif self._warm and self._everyone_trains():
            self._steady = True
        self._counted = examples
        if tick.batches:
            self._update_rates(now)
            progress.loss = tick.loss

    def count(self, step: int) -> None:
        """Records that a step was reached, from any thread. A long stall is not training."""
        progress = self._progress
        with self._lock:
            steps = step - progress.step
            if steps <= 0:
                return
            now = time.monotonic()
            secs = min(now - self._moved, max(_STALL_FACTOR * steps * self._step_secs, 1.0))
            if self._warm:
                progress.kept_secs += secs
                self._step_secs = secs / steps
            progress.step, progress.examples = step, self._updates.examples(step)
            self._moved = now

    def restart(self) -> None:
        """Leaves out the time since the last step, in which something else was done."""
        self._time = self._moved = time.monotonic()
        self._steady = False

    def _update_rates(self, now: float) -> None:
        progress = self._progress
        then, step, examples = self._lately
        if not self._warm or now - then > _RATE_SECS or progress.kept_secs < _RATE_SECS:
            progress.steps_per_second = (progress.step - step) / (now - then)
            progress.examples_per_second = (progress.examples - examples) / (now - then)
        if not self._warm or now - then > _RATE_SECS:
            self._warm, self._lately = True, (now, progress.step, progress.examples)
