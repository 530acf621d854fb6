"""The three traps of TensorFlow's queues, each repeated enough to catch a race."""

import threading

import numpy as np
import psutil
import pytest
import tensorflow as tf

import trainer

v1 = tf.compat.v1
NUMBER = {"n": tf.TensorSpec([], tf.int32)}


@pytest.fixture
def session():
    config = v1.ConfigProto(inter_op_parallelism_threads=8, use_per_session_threads=True)
    config.operation_timeout_in_ms = 60_000
    with tf.Graph().as_default(), v1.Session(config=config) as opened:
        yield opened


def in_threads(*actions):
    threads = [threading.Thread(target=action, daemon=True) for action in actions]
    for thread in threads:
        thread.start()
    return threads


def producer(session, queue, numbers):
    value = v1.placeholder(tf.int32, [])
    enqueue = queue.enqueue({"n": value})
    return lambda: [session.run(enqueue, {value: number}) for number in numbers]


def test_several_dequeues_in_one_run_keep_queue_order(session):
    queue = trainer.BatchQueue(NUMBER)
    stacked = queue.dequeue_many(5)
    sixth = queue.dequeue(after=stacked)
    seventh = queue.dequeue(after=sixth)
    (thread,) = in_threads(producer(session, queue, range(7000)))
    for run in range(1000):
        found = session.run([stacked["n"], sixth["n"], seventh["n"]])
        assert np.hstack(found).tolist() == list(range(7 * run, 7 * run + 7))
    thread.join(60)


def test_sequences_come_padded_with_their_lengths(session):
    queue = trainer.BatchQueue({"ids": tf.TensorSpec([None], tf.int64)})
    ids = v1.placeholder(tf.int64, [None])
    enqueue, batch = queue.enqueue({"ids": ids}), queue.dequeue_many(3)
    for lengths in np.random.default_rng(0).integers(0, 6, (200, 3)).tolist():
        for row, length in enumerate(lengths, 1):
            session.run(enqueue, {ids: [row] * length})
        found = session.run(batch)
        assert found["ids_length"].tolist() == lengths
        padded = [[row] * n + [0] * (max(lengths) - n) for row, n in enumerate(lengths, 1)]
        assert found["ids"].tolist() == padded


def test_consumers_share_a_queue_and_each_gets_consecutive_elements(session):
    queue = trainer.BatchQueue(NUMBER)
    batch, taken = queue.dequeue_many(4)["n"], []

    def consume():
        taken.extend([session.run(batch).tolist() for _ in range(200)])

    for thread in in_threads(producer(session, queue, range(2400)), consume, consume, consume):
        thread.join(90)
    assert sorted(taken) == np.arange(2400).reshape(-1, 4).tolist()


def test_peek_is_always_the_next_dequeue_under_concurrent_producers(session):
    queue = trainer.BatchQueue(NUMBER, capacity=2)
    peek, dequeue, taken = queue.peek()["n"], queue.dequeue()["n"], []
    threads = in_threads(*(producer(session, queue, range(start, 1500, 3)) for start in range(3)))
    for _ in range(1500):
        first, again = session.run(peek), session.run(peek)
        taken.append(session.run(dequeue))
        assert first == again == taken[-1]
    for thread in threads:
        thread.join(60)
    assert sorted(taken) == list(range(1500))


@pytest.mark.slow
def test_handles_are_released_in_bulk_under_a_finalized_graph(session):
    queue = trainer.BatchQueue({"x": tf.TensorSpec([None], tf.int32)})
    value = v1.placeholder(tf.int32, [])
    enqueue = queue.enqueue({"x": tf.fill([1 << 14], value)})
    resident = queue.resident()
    session.graph.finalize()
    sizes = []
    for turn in range(100):
        handles = []
        for number in range(100):
            session.run(enqueue, {value: turn + number})
            handles.append(resident.hold(session))
        assert session.run(resident.element, resident.feed(handles[7]))["x"][0] == turn + 7
        resident.release(session, handles)
        sizes.append(psutil.Process().memory_info().rss)
    # Kept, the 10,000 elements would take 650 MB.
    assert sizes[-1] - sizes[5] < 30e6
    with pytest.raises(tf.errors.InvalidArgumentError):
        session.run(resident.element, resident.feed(handles[0]))
