"""Each shard applies each ticket once, whoever sends it and however often."""

import concurrent.futures
import random

import numpy as np
import pytest

from trainer.base.graph_search import upstream
from trainer.updates.ledger import outstanding


@pytest.mark.parametrize("seed", range(5))
def test_repeated_late_and_torn_batches_count_once_and_the_rest_are_known(counting, seed):
    choose = random.Random(seed)
    counting.open(step=7)
    expected = np.zeros((2, 200), int)
    for turn in range(600):
        ticket, shards = (
            min(max(turn // 3 + choose.randint(-9, 9), 0), 199),
            choose.choice([1, 2, 2]),
        )
        for shard in range(shards):
            # A ticket waits for the one that had its slot before it.
            if ticket >= 64 and not expected[shard, ticket - 64]:
                break
            expected[shard, ticket] = 1
        counting.commit(ticket, shards)
    assert (counting.counts() == expected).all()
    reached, skipped = outstanding(counting.rings())
    everywhere = expected.min(0)
    assert reached == np.flatnonzero(everywhere)[-1] + 1
    assert skipped.tolist() == [ticket for ticket in range(reached) if not everywhere[ticket]]
    assert counting.ledger.step() == 7 + expected.sum(1).min()


def test_workers_that_race_for_every_ticket_apply_each_once(counting):
    counting.open()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        admitted = pool.map(lambda _: all(map(counting.commit, range(200))), range(4))
    assert all(admitted) and (counting.counts() == 1).all()


def test_a_closed_gate_and_a_disowned_ledger_refuse_everything(counting):
    ledger = counting.ledger
    counting.open()
    ledger.pause()
    assert not counting.commit(0) and not ledger.is_open()
    ledger.resume()
    assert counting.commit(1) and ledger.reserve(0, 5, range(99))[0] == range(5)
    ledger.disown()
    assert not counting.commit(2) and not ledger.is_open()
    assert [ledger.reserve(0, 5, range(99))[0] for _ in range(2)] == [range(5, 5)] * 2
    assert np.argwhere(counting.counts()).tolist() == [[0, 1], [1, 1]]


def test_no_lock_is_held_while_a_value_is_on_its_way_to_the_ps(counting):
    ops = counting.session.graph.get_operations()
    unlocks = [op for op in ops if op.type == "ConsumeMutexLock"]
    for unlock in unlocks:
        under_lock = upstream([unlock]) - upstream(unlock.inputs)
        assert not [op.name for op in under_lock if op.type == "Placeholder"]
    assert len(unlocks) > 10
