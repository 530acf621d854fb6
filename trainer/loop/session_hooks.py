"""Runs TensorFlow's SessionRunHooks around each step, alike under both loops."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import tensorflow as tf

from trainer.base.graphs import Session, scratch_variable
from trainer.errors import ConfigError
from trainer.loop.steps import Observer, Tick
from trainer.updates.base import STEP_GATE, Updates

v1 = tf.compat.v1
_log = logging.getLogger(__name__)


class SessionHooks:
    """Build it after `updates`, and before the graph is finalized."""

    def __init__(self, updates: Updates) -> None:
        self._hooks = updates.job.settings.session_hooks
        if not self._hooks:
            return
        updates.expose()
        # Hooks read the step between runs too, so it is a variable of this task's own.
        step = scratch_variable((), tf.int64, "trainer/step")
        tf.identity(step, "global_step")
        v1.add_to_collection(v1.GraphKeys.GLOBAL_STEP, step)
        self._value = v1.placeholder(tf.int64, [])
        self._assign = step.assign(self._value, read_value=False)
        for hook in self._hooks:
            try:
                hook.begin()
            except (KeyError, ValueError) as error:
                raise _unknown_tensor(hook, error) from None

    def start(
        self, session: Session, step: int, stop: Callable[[object, int], None]
    ) -> list[Observer]:
        if not self._hooks:
            return []
        self._session = session
        self._set_step(step)
        for hook in self._hooks:
            with _calling(hook):
                hook.after_create_session(session, tf.train.Coordinator())
        return [_Step(self._set_step), *(_Hook(hook, session, stop) for hook in self._hooks)]

    def end(self) -> None:
        for hook in self._hooks:
            try:
                with _calling(hook):
                    hook.end(self._session)
            except ConfigError as error:
                _log.warning("%s", error)

    def _set_step(self, step: int) -> None:
        self._session.run(self._assign, {self._value: step})


class _Step(Observer):
    def __init__(self, set_step: Callable[[int], None]) -> None:
        self._set_step = set_step

    def after(self, tick: Tick) -> None:
        self._set_step(tick.step)


class _Hook(Observer):
    def __init__(
        self,
        hook: tf.compat.v1.train.SessionRunHook,
        session: Session,
        stop: Callable[[object, int], None],
    ) -> None:
        self._hook = hook
        self._session = session
        self._stop = stop

    def request(self, step: int) -> tf.compat.v1.train.SessionRunArgs:
        self._context = v1.train.SessionRunContext(v1.train.SessionRunArgs([]), self._session)
        with _calling(self._hook):
            asked = self._hook.before_run(self._context) or v1.train.SessionRunArgs(None)
        for fetch in tf.nest.flatten(asked.fetches):
            try:
                if isinstance(fetch, str | tf.Tensor):
                    self._session.graph.as_graph_element(fetch)
            except (KeyError, ValueError) as error:
                raise _unknown_tensor(self._hook, error) from None
        return asked

    def after(self, tick: Tick) -> None:
        if self in tick.answers:
            with _calling(self._hook):
                self._hook.after_run(self._context, tick.answers[self])
            if self._context.stop_requested:
                self._stop(self._hook, tick.step)


def _unknown_tensor(hook: object, error: Exception) -> ConfigError:
    return ConfigError(
        f"{type(hook).__name__} asks for a tensor that the training graph lacks ({error}). Give it "
        "a name: 'loss:0', a dense variable's, or one given by tf.identity(x, name=...)."
    )


@contextlib.contextmanager
def _calling(hook: object) -> Iterator[None]:
    """TensorFlow's hooks report through its logger, which the trainer otherwise keeps quiet."""
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if STEP_GATE not in error.message:
            raise
        raise ConfigError(
            f"{type(hook).__name__} ran a tensor that needs a batch outside a step, which would "
            "take that batch from training. Ask for it in before_run instead."
        ) from None
    finally:
        logger.setLevel(level)
