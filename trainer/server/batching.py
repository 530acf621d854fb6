"""Computes requests in one thread, and together if they have had to wait for it."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from http import HTTPStatus
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from trainer.server import limits
from trainer.server.limits import Refusal

Question = TypeVar("Question")
Answer = TypeVar("Answer")
_BATCH_ROWS = 1024
# Gets a request's answer and the step that it is from, or its error.
Deliver: TypeAlias = Callable[[tuple[Answer, int | None] | Exception], None]


class Answerer(Protocol[Question, Answer]):
    @property
    def step(self) -> int | None: ...

    def answer(self, questions: list[Question]) -> list[Answer]: ...


class Job(NamedTuple, Generic[Question, Answer]):
    """A request. Those that have one `answerer` and one `shape` may be answered together."""

    answerer: Answerer[Question, Answer]
    shape: Hashable
    rows: int
    question: Question


class _Waiting(NamedTuple, Generic[Question, Answer]):
    job: Job[Question, Answer]
    deliver: Deliver[Answer]
    deadline: float


class Batcher(Generic[Question, Answer]):
    """A queue of requests, and the thread that answers them in batches.

    No request waits for others to come. Whoever holds the `lock` keeps batches from running.
    """

    def __init__(self, name: str) -> None:
        self.lock = threading.Lock()
        self.queued_rows = self.batches = 0
        self._queue: list[_Waiting[Question, Answer]] = []
        self._queued = 0
        self._has_work = threading.Condition(threading.Lock())
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, job: Job[Question, Answer], deliver: Deliver[Answer]) -> None:
        """Has another thread call `deliver`, or raises if the queue is full."""
        with self._has_work:
            is_full = self.queued_rows + job.rows > limits.MOST_QUEUED_ROWS
            if is_full or self._queued >= limits.MOST_QUEUED_REQUESTS:
                raise overloaded()
            self._queue.append(_Waiting(job, deliver, time.monotonic() + limits.PATIENCE_SECS))
            self._queued += 1
            self.queued_rows += job.rows
            self._has_work.notify()

    def _work(self) -> None:
        while True:
            self._work_off(self._take())

    def _take(self) -> list[_Waiting[Question, Answer]]:
        with self._has_work:
            self._has_work.wait_for(lambda: self._queue)
            taken, self._queue = self._queue, []
        return taken

    def _work_off(self, taken: Sequence[_Waiting[Question, Answer]]) -> None:
        batches: list[list[_Waiting[Question, Answer]]] = []
        filling: dict[Hashable, list[_Waiting[Question, Answer]]] = {}
        rows: collections.Counter[Hashable] = collections.Counter()
        for waiting in taken:
            kind = id(waiting.job.answerer), waiting.job.shape
            if kind not in filling or rows[kind] + waiting.job.rows > _BATCH_ROWS:
                filling[kind], rows[kind] = [], 0
                batches.append(filling[kind])
            filling[kind].append(waiting)
            rows[kind] += waiting.job.rows
        for batch in batches:
            answers = self._answers(batch)
            with self._has_work:
                self._queued -= len(batch)
                self.queued_rows -= sum(waiting.job.rows for waiting in batch)
            for waiting, answer in zip(batch, answers, strict=True):
                # The event loop may have closed, as the server ends.
                with contextlib.suppress(RuntimeError):
                    waiting.deliver(answer)

    def _answers(
        self, batch: Sequence[_Waiting[Question, Answer]]
    ) -> list[tuple[Answer, int | None] | Exception]:
        """Halves a batch that fails, until the error is that of one request."""
        answerer = batch[0].job.answerer
        try:
            if time.monotonic() > batch[0].deadline:
                raise overloaded()
            with self.lock:
                self.batches += 1
                step = answerer.step
                return [(each, step) for each in answerer.answer([w.job.question for w in batch])]
        except Exception as error:
            if len(batch) == 1:
                return [error]
        return self._answers(batch[: len(batch) // 2]) + self._answers(batch[len(batch) // 2 :])


def overloaded() -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "The server is overloaded. Try again later.")
