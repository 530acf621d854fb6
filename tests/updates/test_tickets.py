"""Whatever the other workers do with their tickets, those that live on train every batch."""

import itertools
import random
import types

import pytest

from trainer.pipeline.order import RowOrder
from trainer.pipeline.plan import Goal, Plan, Position
from trainer.updates import tickets
from trainer.updates.tickets import Tickets

PLAN = Plan(Position(), 200, 1, Goal(max_steps=None, epochs=1))


class Groups(RowOrder):
    def __init__(self, groups):
        self.groups = groups

    def group_of(self, position):
        return position % self.groups


def worker(counting, rank=0, groups=1):
    return Tickets(counting.ledger, PLAN, Groups(groups), rank, 3), []


def test_even_workers_keep_to_their_own_groups(counting, monkeypatch):
    monkeypatch.setattr(tickets, "time", types.SimpleNamespace(monotonic=lambda: 0))
    counting.open()
    workers = [worker(counting, rank, 3)[0] for rank in range(3)]
    for rank, chooser in list(enumerate(workers)) * 80:
        for ticket in chooser.take(1):
            assert ticket % 3 == rank
            chooser.settle(ticket, retry=not counting.commit(ticket))
    assert (counting.counts() == 1).all()


def test_without_faults_no_ticket_is_handed_out_twice_before_the_end(counting):
    counting.open()
    workers, handed = [worker(counting)[0] for _ in range(3)], []
    for chooser in itertools.islice(itertools.cycle(workers), 200):
        (ticket,) = chooser.take(1)
        chooser.settle(ticket, retry=not counting.commit(ticket))
        handed.append(ticket)
    assert handed == list(range(200))
    assert [chooser.take(4) for chooser in workers] == [[], [], []]


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_the_tickets_of_dead_and_stuck_workers_are_trained_by_the_others(
    counting, monkeypatch, seed, groups
):
    choose, clock = random.Random(seed), itertools.count(step=0.05)
    monkeypatch.setattr(tickets, "time", types.SimpleNamespace(monotonic=clock.__next__))
    counting.open()
    assert worker(counting, 2, groups)[0].take(4), "this worker never trains what it holds"
    workers, deaths = [worker(counting, rank, groups) for rank in range(2)], 0
    for _ in range(20_000):
        place = choose.randrange(2)
        chooser, held = workers[place]
        if len(held) < 2:
            held += chooser.take(choose.randint(1, 4))
        if held and choose.random() < 0.04:
            counting.commit(held[0], shards=choose.randrange(2))
            workers[place], deaths = worker(counting, place, groups), deaths + 1
        elif held:
            ticket = held.pop(0)
            chooser.settle(ticket, retry=not counting.commit(ticket))
        if counting.ledger.step() == PLAN.last_step:
            break
    assert deaths and (counting.counts() == 1).all()
