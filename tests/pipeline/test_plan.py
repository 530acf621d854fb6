"""However a run is cut into plans, each position is trained once."""

import collections
import json
import random

import pytest

from trainer.pipeline.plan import Goal, Plan, Position, share


def untrained(position):
    return {place for start, stop in position.gaps for place in range(start, stop)}


@pytest.mark.parametrize("seed", range(200))
def test_any_sequence_of_stops_and_batch_sizes_trains_each_position_once(seed):
    choose = random.Random(seed)
    rows, epochs = choose.randint(1, 40), choose.randint(1, 4)
    position, trained, steps = Position(), collections.Counter(), 0
    while True:
        plan = Plan(position, rows, choose.randint(1, 12), Goal(max_steps=None, epochs=epochs))
        plan = Plan.from_json(json.loads(json.dumps(plan.to_json())))
        if not plan.tickets:
            break
        reached = choose.randint(1, len(plan.tickets))
        skipped = {ticket for ticket in range(reached - 1) if choose.random() < 0.3}
        for ticket in set(range(reached)) - skipped:
            start, stop = plan.span(ticket)
            assert 0 < stop - start <= plan.batch_size and start // rows == (stop - 1) // rows
            trained.update(range(start, stop))
            steps += 1
        position = plan.position(reached, skipped)
        assert set(range(position.frontier)) - untrained(position) == set(trained)
        assert (position.step, position.examples) == (steps, len(trained))
    assert trained == collections.Counter(range(rows * epochs))


@pytest.mark.parametrize("seed", range(50))
def test_the_first_target_reached_ends_the_plan(seed):
    choose = random.Random(seed)
    rows, size, epochs, most = (choose.randint(1, limit) for limit in (40, 12, 4, 30))
    plan = Plan(Position(), rows, size, Goal(max_steps=most, epochs=epochs))
    assert plan.last_step == min(most, epochs * len(range(0, rows, size)))
    done = choose.randint(0, len(plan.tickets))
    rest = Plan(plan.position(done), rows, size, plan.goal)
    assert [rest.span(t) for t in rest.tickets] == [plan.span(t) for t in plan.tickets[done:]]


@pytest.mark.parametrize("parts", range(1, 9))
def test_shares_tile_a_batch_evenly_and_the_first_is_never_empty(parts):
    for count in range(1, 30):
        shares = [range(*share(count, index, parts)) for index in range(parts)]
        assert [row for part in shares for row in part] == list(range(count))
        assert shares[0] and max(map(len, shares)) - min(map(len, shares)) <= 1
