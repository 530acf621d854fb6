"""MonitoredSession and Supervisor behind one interface, around a session that is already open."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import tensorflow as tf

from trainer.base.graphs import Session

T = TypeVar("T")

_STOP_GRACE_SECS = 1


class Driver(Protocol):
    """Runs the steps. It has started the queue runners, and says when one has failed."""

    def should_stop(self) -> bool: ...

    def run(self, action: Callable[[Session], T]) -> T: ...


class _OneSession(tf.compat.v1.train.SessionCreator):
    """Hands out a session, once, as the creator or the manager that each loop asks for.

    MonitoredSession would retry a lost peer for ever, in a graph whose queue is by then stale.
    Refusing it a second session hands recovery to the caller, which has deadlines.
    """

    def __init__(self, session: Session) -> None:
        self._unused = [session]

    def create_session(self) -> Session:
        if not self._unused:
            raise tf.errors.CancelledError(None, None, "The connection to a peer was lost.")
        return self._unused.pop()

    def prepare_session(self, master: str, **unused: object) -> Session:
        return self.create_session()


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
def _monitored(session: Session) -> Iterator[Driver]:
    monitored = tf.compat.v1.train.MonitoredSession(
        _OneSession(session), stop_grace_period_secs=_STOP_GRACE_SECS
    )
    try:
        yield _Monitored(monitored)
    finally:
        # Its own __exit__ would swallow an OutOfRangeError.
        with contextlib.suppress(tf.errors.OpError, RuntimeError):
            monitored.close()


@contextlib.contextmanager
def _supervised(session: Session) -> Iterator[Driver]:
    supervisor = tf.compat.v1.train.Supervisor(
        session.graph,
        session_manager=_OneSession(session),
        init_op=None,
        ready_op=None,
        ready_for_local_init_op=None,
        local_init_op=None,
        saver=None,
        summary_op=None,
        summary_writer=None,
        global_step=None,
        stop_grace_secs=_STOP_GRACE_SECS,
    )
    supervisor.prepare_or_wait_for_session(start_standard_services=False)
    try:
        supervisor.start_queue_runners(session)
        yield _Supervised(supervisor, session)
    finally:
        with contextlib.suppress(tf.errors.OpError):
            supervisor.stop(ignore_live_threads=True)
        with contextlib.suppress(tf.errors.OpError):
            session.close()


# Each starts the queue runners of a finished graph, and closes the session at its end.
# Checkpoints and summaries are the trainer's own, so that both loops keep the same promises.
LOOPS = {"monitored": _monitored, "supervisor": _supervised}
