"""The master's decisions, with a fake clock and no process."""

import dataclasses
import itertools
import math

import pytest

from tests.support.clock import FakeClock
from trainer import TaskSpec
from trainer.coordination.heartbeat import Beat, TaskState
from trainer.roles import states
from trainer.roles.states import MOVES, Event, Membership, Over, State

PS, WORKER = TaskSpec("ps", 0), TaskSpec("worker", 1)
GENERATION = 7


class FakePeers:
    def __init__(self):
        self.beats = {
            task: Beat(task=str(task), incarnation="first", state=TaskState.WAITING)
            for task in (PS, WORKER)
        }

    def change(self, task, **fields):
        self.beats[task] = dataclasses.replace(self.beats[task], **fields)

    def beat(self, task):
        return self.beats.get(task)

    def problem(self, task):
        return None if task in self.beats else "is dead"

    def missing(self, members, tasks):
        lost = (t for t in tasks if self.problem(t) or self.beats[t].incarnation != members[str(t)])
        return next((f"{task} is lost." for task in lost), None)


@pytest.fixture
def peers():
    return FakePeers()


@pytest.fixture
def clock():
    return FakeClock()


def watch(peers, clock, servers=(PS,)):
    own = Beat(task="worker-0", incarnation="own")
    return Membership(GENERATION, own, peers, [*servers, WORKER], servers, clock)


def reachable(start, avoiding=()):
    found, new = set(), {start}
    while new:
        found |= new
        new = {to for state in new for to in MOVES.get(state, {}).values()} - found - {*avoiding}
    return found


def test_every_state_is_reached_and_leads_to_the_end():
    assert reachable(State.PREPARING) == set(State)
    assert all(State.DONE in reachable(state) for state in State)


def test_no_job_that_has_trained_ends_without_saving_and_then_finishing():
    assert State.FINISHING not in reachable(State.TRAINING, avoiding=[State.SAVING])
    # A change saves, and prepares a job that has a part to train.
    assert State.DONE not in reachable(State.TRAINING, avoiding=[State.FINISHING, State.CHANGING])


def test_after_a_fault_nothing_is_trained_before_the_job_is_planned_again():
    assert {moves[Event.FAULT] for moves in MOVES.values() if Event.FAULT in moves} == {
        State.RECOVERING
    }
    assert reachable(State.RECOVERING, avoiding=[State.PLANNING]) == {State.RECOVERING}


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({}, None),
        ({"max_steps": 11}, None),
        ({"max_steps": 10}, Over.OUT_OF_STEPS),
        ({"max_steps": 0, "follows": True}, Over.OUT_OF_STEPS),
        # A run that has gone back to a checkpoint still trains as far as the hook had seen.
        ({"stop_step": 11}, None),
        ({"stop_step": 10, "follows": True}, Over.STOP_REQUESTED),
        ({"has_rows": False}, Over.OUT_OF_DATA),
        ({"has_rows": False, "follows": True}, None),
    ],
)
def test_why_a_job_is_over_at_step_10(facts, reason):
    usual = {"max_steps": None, "stop_step": math.inf, "has_rows": True, "follows": False}
    assert states.why_over(10, **usual | facts) is reason


@pytest.mark.parametrize(
    ("over", "has_rows", "has_generation", "needs_generation"),
    itertools.product([None, Over.STOP_REQUESTED], *[[False, True]] * 3),
)
def test_planning_trains_only_in_a_generation_and_reports_only_a_whole_checkpoint(
    over, has_rows, has_generation, needs_generation
):
    event = states.after_planning(
        over, has_rows=has_rows, has_generation=has_generation, needs_generation=needs_generation
    )
    following = MOVES[State.PLANNING][event]
    assert (following is State.TRAINING) == (has_generation and has_rows and not over)
    assert (following is State.GATHERING) == (
        not has_generation and (needs_generation or (has_rows and not over))
    )
    if following is not State.GATHERING:
        assert (following is State.SAVING) == bool(over)


def test_tasks_are_ready_once_they_are_alive_and_have_left_the_last_generation(peers):
    peers.change(PS, state=TaskState.SERVING)
    assert states.why_not_ready(peers, [PS, WORKER]) == {}
    peers.change(WORKER, state=TaskState.TRAINING)
    peers.change(PS, leaving=True)
    assert states.why_not_ready(peers, [PS, WORKER]) == {PS: "is stopping", WORKER: "is training"}
    del peers.beats[PS]
    assert states.why_not_ready(peers, [PS]) == {PS: "is dead"}


@pytest.mark.parametrize("task", [PS, WORKER])
def test_a_restart_ends_the_generation_but_only_a_servers_ends_its_checkpoint(peers, clock, task):
    membership = watch(peers, clock)
    assert membership.fault(is_saving=False) is None
    peers.change(task, incarnation="second")
    assert membership.fault(is_saving=False) == f"{task} is lost."
    assert bool(membership.fault(is_saving=True)) == (task == PS)


def test_only_a_worker_that_gave_up_this_generation_ends_it(peers, clock):
    membership = watch(peers, clock)
    peers.change(WORKER, abandoned=GENERATION - 1)
    assert membership.fault(is_saving=False) is None
    peers.change(WORKER, abandoned=GENERATION)
    assert membership.fault(is_saving=False) == "worker-1 lost touch with a peer."


@pytest.mark.parametrize("servers", [[PS], []])
def test_a_stopping_task_waits_for_a_slow_step_only_if_no_server_has_the_weights(
    peers, clock, servers
):
    membership = watch(peers, clock, servers)
    clock.now += 100
    assert membership.fault(is_saving=False) is None and not membership.why_to_end
    peers.change(WORKER, leaving=True)
    assert membership.fault(is_saving=False) is None and membership.why_to_end
    clock.now += states.SHORT_STEP_SECS
    assert membership.fault(is_saving=False) is None
    clock.now += 0.1
    assert membership.fault(is_saving=False) == ("worker-1 is stopping." if servers else None)
    assert membership.fault(is_saving=True) is None
