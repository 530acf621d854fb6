"""MonitoredSession and Supervisor behind one interface."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import tensorflow as tf

from trainer.base.graphs import ConfigProto, Session

T = TypeVar("T")

_STOP_GRACE_SECS = 1


class Driver(Protocol):
    def should_stop(self) -> bool: ...

    def run(self, action: Callable[[Session], T]) -> T: ...


class _Once(tf.compat.v1.train.SessionCreator):
    """MonitoredSession retries a lost peer for ever, in a graph whose queue is by then stale.

    Refusing it a second session hands recovery to the caller, which has deadlines.
    """

    def __init__(self, creator: tf.compat.v1.train.SessionCreator) -> None:
        self._creator = creator
        self._used = False

    def create_session(self) -> Session:
        if self._used:
            raise tf.errors.CancelledError(None, None, "The connection to a peer was lost.")
        self._used = True
        return self._creator.create_session()


class _Monitored:
    def __init__(self, session: tf.compat.v1.train.MonitoredSession) -> None:
        self._session = session
        self.should_stop = session.should_stop

    def run(self, action: Callable[[Session], T]) -> T:
        def step(step_context: tf.compat.v1.train.MonitoredSession.StepContext) -> T:
            return action(step_context.session)

        return self._session.run_step_fn(step)  # type: ignore[no-any-return]


class _Supervised:
    def __init__(self, supervisor: tf.compat.v1.train.Supervisor, session: Session) -> None:
        self._session = session
        self.should_stop = supervisor.should_stop

    def run(self, action: Callable[[Session], T]) -> T:
        return action(self._session)


@contextlib.contextmanager
def _monitored(
    target: str, config: ConfigProto, prepare: Callable[[Session], None]
) -> Iterator[Driver]:
    nothing_missing = tf.constant([], tf.string)
    scaffold = tf.compat.v1.train.Scaffold(
        init_op=tf.compat.v1.tables_initializer(),
        init_fn=lambda _, session: prepare(session),
        ready_op=nothing_missing,
        ready_for_local_init_op=nothing_missing,
        # There is nothing to do, and TensorFlow optimizes the graph anew for each distinct fetch.
        local_init_op=nothing_missing,
        saver=tf.compat.v1.train.Saver([], allow_empty=True),
    )
    creator = _Once(tf.compat.v1.train.ChiefSessionCreator(scaffold, target, config))
    session = tf.compat.v1.train.MonitoredSession(creator, stop_grace_period_secs=_STOP_GRACE_SECS)
    try:
        yield _Monitored(session)
    finally:
        # Its own __exit__ would swallow an OutOfRangeError.
        with contextlib.suppress(tf.errors.OpError, RuntimeError):
            session.close()


@contextlib.contextmanager
def _supervised(
    target: str, config: ConfigProto, prepare: Callable[[Session], None]
) -> Iterator[Driver]:
    supervisor = tf.compat.v1.train.Supervisor(
        init_op=tf.compat.v1.tables_initializer(),
        init_fn=prepare,
        ready_op=None,
        ready_for_local_init_op=None,
        local_init_op=None,
        saver=None,
        summary_op=None,
        summary_writer=None,
        global_step=None,
        stop_grace_secs=_STOP_GRACE_SECS,
    )
    session = supervisor.prepare_or_wait_for_session(target, config, start_standard_services=False)
    try:
        supervisor.start_queue_runners(session)
        yield _Supervised(supervisor, session)
    finally:
        with contextlib.suppress(tf.errors.OpError):
            supervisor.stop(ignore_live_threads=True)
        with contextlib.suppress(tf.errors.OpError):
            session.close()


# Each finalizes the default graph, calls `prepare` on a new session, then starts queue runners.
# Checkpoints and summaries are the trainer's own, so that both loops keep the same promises.
LOOPS = {"monitored": _monitored, "supervisor": _supervised}
