"""When checkpoints and deltas fall due, by a fake clock."""

import math

import pytest

from tests.support.clock import FakeClock
from trainer.checkpoints.schedule import Backlog, Cadence, Periods, Save, SaveSchedule

WITH_DELTAS = Periods(checkpoint=600, delta=10, bound=60)
WITHOUT = Periods(checkpoint=60, delta=math.inf, bound=60)


def saves(periods, secs, every_steps=None, write_secs=0, **backlog):
    """The second and the kind of each save, in a job that takes a step a second."""
    clock, found, written = FakeClock(), [], 0
    schedule = SaveSchedule(periods, every_steps, Backlog(step=0, **backlog), clock)
    for second in range(1, secs + 1):
        clock.now += 1
        if due := schedule.take_due(second, is_writing=second < written):
            schedule.note_cut(second, due)
            found.append((second, due))
            written = second + write_secs
    return found


@pytest.mark.parametrize(
    ("checkpoint", "delta", "is_large", "periods"),
    [
        ("auto", "auto", False, (60, math.inf, 60)),
        ("auto", "auto", True, (600, 10, 60)),
        ("auto", None, True, (60, math.inf, 60)),
        ("auto", 120, False, (600, 120, 120)),
        (60, "auto", True, (60, 10, 60)),
        (None, "auto", True, (math.inf,) * 3),
        (None, 5, False, (math.inf, 5, math.inf)),
    ],
)
def test_what_is_left_unset_follows_the_tables(checkpoint, delta, is_large, periods):
    assert Cadence(checkpoint, delta).periods(has_large_tables=is_large) == periods


def test_deltas_fill_the_time_between_checkpoints():
    found = saves(WITH_DELTAS, 1200)
    assert [second for second, _ in found] == list(range(10, 1201, 10))
    assert [second for second, kind in found if kind is Save.ORDINARY] == [600, 1200]


def test_a_slow_write_puts_off_a_delta_but_never_past_the_bound():
    assert [second for second, _ in saves(WITH_DELTAS, 70, write_secs=25)] == [10, 35, 60]
    assert [second for second, _ in saves(WITH_DELTAS, 140, write_secs=999)] == [10, 70, 130]


def test_a_due_step_gets_an_ordinary_checkpoint_even_during_a_write():
    found = saves(WITH_DELTAS, 30, every_steps=12, write_secs=5)
    assert found == [(10, Save.DELTA), (12, Save.ORDINARY), (22, Save.DELTA), (24, Save.ORDINARY)]


def test_saves_come_sooner_after_a_fault_that_cost_work():
    assert [second for second, _ in saves(WITHOUT, 190, lost_secs=8)] == [4, 12, 28, 60, 120, 180]
    assert saves(Periods(math.inf, math.inf, math.inf), 190, lost_secs=8) == []


def test_a_new_generation_counts_what_the_last_one_left_unsaved():
    assert saves(WITHOUT, 20, unsaved_secs=45) == [(15, Save.ORDINARY)]
    assert saves(WITH_DELTAS, 20, deltas=58) == [(10, Save.DELTA), (20, Save.ORDINARY)]


def test_other_workers_are_allowed_time_only_from_a_snapshot_that_was_published():
    clock = FakeClock()
    schedule = SaveSchedule(WITHOUT, None, Backlog(step=0), clock)
    clock.now += 50
    schedule.note_cut(5, Save.ORDINARY)
    clock.now += 7
    assert schedule.secs_left == 3
    schedule.note_saved()
    assert schedule.secs_left == 53
