"""Reports steps to the heartbeat, and to the user's hooks."""

import functools
from collections.abc import Callable

from trainer.coordination.heartbeat import Heartbeat, TaskState
from trainer.hooks import Report
from trainer.loop.steps import Every, Observer, Tick
from trainer.updates.base import Updates


class StepHooks(Observer):
    """Calls hooks after steps. `check` raises once the generation is given up."""

    def __init__(
        self,
        updates: Updates,
        heartbeat: Heartbeat,
        check: Callable[[], None],
        stop: Callable[[object, int], None],
    ) -> None:
        self._heartbeat = heartbeat
        self._updates = updates
        self._check = check
        self._stop = stop
        self._hooks = [
            (hook, Every(updates.step, getattr(hook, "every_steps", 1), None))
            for hook in updates.job.settings.hooks_with("after_step")
        ]

    def limit(self, step: int) -> int | None:
        return min((every.next_step or 0 for _, every in self._hooks), default=None)

    def after(self, tick: Tick) -> None:
        self._check()
        if not tick.batches:
            return
        self._heartbeat.note(
            state=TaskState.TRAINING, step=tick.step, trained=self._updates.generation_id
        )
        for hook, every in self._hooks:
            if every.is_due(tick.step):
                every.restart(tick.step)
                report = Report(
                    step=tick.step,
                    examples=self._updates.examples(tick.step),
                    loss=tick.loss,
                    is_master=self._updates.job.topology.is_master,
                    on_stop=functools.partial(self._stop, hook, tick.step),
                )
                hook.after_step(report)
