"""Work in a thread that can be walked away from, because TensorFlow may never return."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from trainer.base.graphs import Session, on_host

T = TypeVar("T")


class Interrupted(Exception):
    """Ends a stretch of work that cannot go on, though the job can. The message says why."""


class CancellableThread(Generic[T]):
    """Runs `action(thread)`. The action calls `check` before anything that others could see."""

    def __init__(self, name: str, action: Callable[["CancellableThread[T]"], T]) -> None:
        self.done = threading.Event()
        self.error: BaseException | None = None
        self._cancelled = False
        self._session: Session | None = None
        threading.Thread(target=self._run, args=(action,), name=name, daemon=True).start()

    def result(self) -> T:
        if self.error:
            raise self.error
        return self._value

    def check(self) -> None:
        if self._cancelled:
            raise Interrupted("The work was given up.")

    def use(self, session: Session) -> None:
        """Names the session to close on `cancel`, which ends most calls that are waiting."""
        self._session = session
        self.check()

    def cancel(self) -> None:
        if not self._cancelled and not self.done.is_set():
            self._cancelled = True
            threading.Thread(target=self._close, name="closer", daemon=True).start()

    def _close(self) -> None:
        # The action's thread may clear the attribute at any moment.
        session = self._session
        if session:
            with contextlib.suppress(Exception):
                session.close()

    def _run(self, action: Callable[["CancellableThread[T]"], T]) -> None:
        try:
            self._value = action(self)
        except BaseException as error:
            self.error = error
        finally:
            self._session = None
            self.done.set()


def apart(action: Callable[[], T], check: Callable[[], None]) -> T:
    """Runs something long outside this thread's graph, and leaves it once `check` raises."""
    thread = CancellableThread("apart", lambda _: action())
    while not thread.done.wait(0.05):
        check()
    return thread.result()


def eagerly(action: Callable[[], T]) -> T:
    """Runs something in eager mode on the CPU, as a new thread has no graph."""

    def run() -> T:
        with on_host():
            return action()

    return apart(run, lambda: None)


@contextlib.contextmanager
def meanwhile(*actions: Callable[[], T]) -> Iterator[list[CancellableThread[T]]]:
    """Runs each action in a thread during the block. Once all have ended, raises any error."""
    threads = [CancellableThread("meanwhile", lambda _, run=run: run()) for run in actions]  # type: ignore[misc]
    try:
        yield threads
    finally:
        for thread in threads:
            thread.done.wait()
    for thread in threads:
        thread.result()


def side_by_side(action: Callable[[int], T], count: int) -> list[T]:
    """Calls an action with each number below `count`, all at once, and returns the results.

    It raises the first one's error once all have ended.
    """
    with meanwhile(*(functools.partial(action, number) for number in range(count))) as threads:
        pass
    return [thread.result() for thread in threads]
