"""The queue's limits."""

import queue

import pytest

from trainer.server import limits
from trainer.server.batching import Batcher, Job


class Doubler:
    step = 5

    def answer(self, questions):
        return [2 * question for question in questions]


@pytest.mark.parametrize(("rows", "most"), [(1, limits.MOST_QUEUED_REQUESTS), (8192, 8)])
def test_a_full_queue_refuses_at_once_and_answers_all_that_it_took(rows, most):
    batcher, answerer, answers = Batcher("test"), Doubler(), queue.SimpleQueue()
    with batcher.lock:
        for number in range(most):
            batcher.submit(Job(answerer, (), rows, number), answers.put)
        with pytest.raises(limits.Refusal) as refused:
            batcher.submit(Job(answerer, (), rows, -1), answers.put)
    assert refused.value.status == 503
    assert [answers.get(timeout=60) for _ in range(most)] == [(2 * n, 5) for n in range(most)]
    assert batcher.queued_rows == 0
