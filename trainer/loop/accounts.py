"""The master's accounts of speed and of what faults cost, carried across its restarts."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from trainer.coordination.heartbeat import period_secs, read_beats
from trainer.loop.steps import Observer, Tick
from trainer.result import Result
from trainer.run.directory import RunDir
from trainer.run.progress import Display, Progress
from trainer.updates.base import Updates

_RATE_SECS = 2.0
_COUNT_SECS = 5.0


class Accounts:
    """A pause longer than `longest_gap` is taken for a new submission, and not for a fault."""

    def __init__(self, run_dir: RunDir, started: float, longest_gap: float) -> None:
        self._run_dir = run_dir
        self.progress = progress = Progress.read(run_dir) or Progress()
        gap = time.time() - progress.time
        since = progress.time if progress.interrupted and 0 < gap < longest_gap else started
        self._origin = time.monotonic() - progress.elapsed_secs - max(time.time() - since, 0)
        progress.interrupted, progress.loss = True, None
        self._display = Display()
        self._written = self._counted = 0.0

    def resume(self, step: int, last_step: int, examples: int) -> None:
        progress = self.progress
        if (lost := progress.step - step) > 0:
            progress.steps_redone += lost
            progress.kept_secs *= step / progress.step
        progress.step, progress.last_step, progress.examples = step, last_step, examples
        self._counted = 0.0

    def faults(self) -> dict[str, float]:
        names = ("restarts", "steps_redone", "goodput")
        return {name: getattr(self.progress, name) for name in names}

    def publish(self) -> None:
        if time.monotonic() - self._written > period_secs(self._run_dir):
            self._write()
            self._display.show(self.progress)

    def close(self, *, interrupted: bool) -> None:
        self._display.close()
        self.progress.interrupted, self._counted = interrupted, 0.0
        self._write()

    def result(self, metrics: Mapping[str, float]) -> Result:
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
        )

    def _write(self) -> None:
        progress = self.progress
        self._written = now = time.monotonic()
        progress.elapsed_secs, progress.time = now - self._origin, time.time()
        # A full disk is reported by the checkpoint that meets it.
        with contextlib.suppress(OSError):
            if now - self._counted > _COUNT_SECS:
                self._counted = now
                progress.restarts = sum(beat.restarts for beat in read_beats(self._run_dir))
            progress.write(self._run_dir)


class Meter(Observer):
    """Enters one generation's steps in the accounts.

    The steady state leaves out the first call, in which TensorFlow optimises the graph, the time
    until `everyone_trains`, and evaluations.
    """

    def __init__(
        self, accounts: Accounts, updates: Updates, everyone_trains: Callable[[], bool]
    ) -> None:
        self._progress = accounts.progress
        self._updates = updates
        self._everyone_trains = everyone_trains
        self._warm = self._steady = False
        self._time = time.monotonic()
        self._lately = (self._time, self._progress.step, self._progress.examples)

    def after(self, tick: Tick) -> None:
        progress, now = self._progress, time.monotonic()
        secs, self._time = now - self._time, now
        examples = self._updates.examples(tick.step)
        if self._warm:
            progress.kept_secs += secs
        if self._steady:
            progress.steady_secs += secs
            progress.steady_examples += examples - progress.examples
            waits = {"input": tick.input_secs, "communication": tick.communication_secs}
            for name, part in {**waits, "compute": secs - sum(waits.values())}.items():
                progress.secs[name] = progress.secs.get(name, 0.0) + part
        elif self._warm and self._everyone_trains():
            self._steady = True
        progress.step, progress.examples = tick.step, examples
        if tick.batches:
            self._update_rates(now)
            progress.loss = tick.loss

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        yield
        self._time, self._steady = time.monotonic(), False

    def _update_rates(self, now: float) -> None:
        progress = self._progress
        then, step, examples = self._lately
        if not self._warm or now - then > _RATE_SECS or progress.kept_secs < _RATE_SECS:
            progress.steps_per_second = (progress.step - step) / (now - then)
            progress.examples_per_second = (progress.examples - examples) / (now - then)
        if not self._warm or now - then > _RATE_SECS:
            self._warm, self._lately = True, (now, progress.step, progress.examples)
