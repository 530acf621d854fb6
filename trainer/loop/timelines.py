"""Chrome-trace timelines and step stats for chosen steps."""

import logging
from collections.abc import Sequence

import tensorflow as tf

from trainer import storage
from trainer.base import tf_private
from trainer.cluster.topology import TaskSpec
from trainer.loop.steps import Observer, Tick
from trainer.run.directory import RunDir
from trainer.run.events import Events

v1 = tf.compat.v1
_log = logging.getLogger(__name__)


class Timelines(Observer):
    """Traces each chosen step, or the first that this task takes once the cluster is past it."""

    def __init__(
        self,
        steps: Sequence[int],
        step: int,
        run_dir: RunDir,
        task: TaskSpec,
        events: Events | None,
    ) -> None:
        self._pending = sorted({chosen for chosen in steps if chosen > step})
        self._run_dir = run_dir
        self._task = task
        self._events = events

    def limit(self, step: int) -> int | None:
        return max(self._pending[0] - 1, step + 1) if self._pending else None

    def request(self, step: int) -> tf.compat.v1.train.SessionRunArgs | None:
        if not (self._pending and self._pending[0] <= step + 1):
            return None
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
        return v1.train.SessionRunArgs(None, options=options)

    def after(self, tick: Tick) -> None:
        if self not in tick.answers:
            return
        trace = tick.answers[self].run_metadata
        step = self._pending.pop(0)
        stats = trace.step_stats
        stem = self._run_dir.join("timelines", f"step-{step}-{self._task}")
        with storage.writing(self._run_dir.path):
            chrome = tf_private.chrome_trace(trace)
            storage.write_text(stem + ".json", chrome, durable=False)
            storage.write_text(stem + ".pbtxt", str(stats), durable=False)
        if self._events:
            self._events.trace(step, trace)
        _log.info("Wrote %s.json. Open it in chrome://tracing or Perfetto.", stem)
