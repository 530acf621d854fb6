"""Gives the Saver its turn between steps."""

from trainer.checkpoints.saver import Saver
from trainer.loop.steps import Observer, Tick


class PeriodicSave(Observer):
    def __init__(self, saver: Saver) -> None:
        self._saver = saver

    def limit(self, step: int) -> int | None:
        return self._saver.next_step

    def after(self, tick: Tick) -> None:
        self._saver.raise_errors()
        self._saver.poll(tick.step)
