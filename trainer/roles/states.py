"""The master's states, the moves between them, and the decisions that choose a move.

Nothing here touches a file, a process or TensorFlow. `master.py` does the work of each state.
"""

import enum
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from trainer.cluster.topology import TaskSpec
from trainer.coordination.heartbeat import Beat, TaskState

# Where weights can be saved without the step, a longer one is not waited for.
SHORT_STEP_SECS = 2.0


class State(enum.Enum):
    PREPARING = "checks the data and the model, and begins a run if there is none"
    PLANNING = "chooses what to train next"
    GATHERING = "waits for the tasks that it needs"
    OPENING = "builds a generation's graph, and takes over or restores the weights"
    TRAINING = "takes steps until the plan ends"
    REPORTING = "saves, evaluates and exports, in a job that follows its data"
    AWAITING_DATA = "waits for a new part"
    CHANGING = "saves and closes the generation, so that the run's columns can change"
    SAVING = "writes the generation's last checkpoint"
    RECOVERING = "gives up the generation"
    FINISHING = "evaluates, exports and writes the result"
    DONE = "has ended the job"


class Event(enum.Enum):
    COMPLETED = "the state's work is done"
    ALREADY_FINISHED = "an earlier job has done all that is asked"
    NEEDS_GENERATION = "there is work, and no generation is open"
    NEXT_PLAN = "there is work for the open generation"
    CHANGE_DUE = "columns must change before the next part is trained"
    CAUGHT_UP = "all the data is trained, and more may come"
    OVER = "the job has no more to train"
    REPLAY_GOES_ON = "a replay has finished its first part, as the job that first trained it did"
    TASK_STOPPING = "this task or another was told to stop, while a generation is open"
    FAULT = "a task was lost"


# Besides these, an error or a signal may end the master in any state.
MOVES: Mapping[State, Mapping[Event, State]] = {
    State.PREPARING: {Event.COMPLETED: State.PLANNING, Event.ALREADY_FINISHED: State.DONE},
    State.PLANNING: {
        Event.NEEDS_GENERATION: State.GATHERING,
        Event.NEXT_PLAN: State.TRAINING,
        Event.CHANGE_DUE: State.CHANGING,
        Event.CAUGHT_UP: State.REPORTING,
        Event.OVER: State.SAVING,
        Event.TASK_STOPPING: State.SAVING,
        Event.FAULT: State.RECOVERING,
    },
    State.GATHERING: {Event.COMPLETED: State.OPENING},
    State.OPENING: {Event.COMPLETED: State.TRAINING, Event.FAULT: State.RECOVERING},
    State.TRAINING: {
        Event.COMPLETED: State.PLANNING,
        Event.TASK_STOPPING: State.SAVING,
        Event.FAULT: State.RECOVERING,
    },
    State.REPORTING: {
        Event.COMPLETED: State.AWAITING_DATA,
        Event.OVER: State.SAVING,
        Event.TASK_STOPPING: State.SAVING,
        Event.FAULT: State.RECOVERING,
    },
    State.AWAITING_DATA: {
        Event.COMPLETED: State.PLANNING,
        Event.TASK_STOPPING: State.SAVING,
        Event.FAULT: State.RECOVERING,
    },
    State.CHANGING: {Event.COMPLETED: State.PREPARING, Event.FAULT: State.RECOVERING},
    State.SAVING: {Event.COMPLETED: State.FINISHING, Event.FAULT: State.RECOVERING},
    State.RECOVERING: {Event.COMPLETED: State.PLANNING},
    State.FINISHING: {
        Event.COMPLETED: State.DONE,
        Event.REPLAY_GOES_ON: State.PREPARING,
        Event.FAULT: State.RECOVERING,
    },
}


class Over(enum.Enum):
    """Why a job trains no more."""

    OUT_OF_STEPS = "it has reached Trainer.max_steps"
    STOP_REQUESTED = "a hook has stopped it, or it has stopped improving"
    OUT_OF_DATA = "it has trained all its data"


def why_over(
    step: int, *, max_steps: int | None, stop_step: float, has_rows: bool, follows: bool
) -> Over | None:
    """Says why the job ends at this step. None if it goes on, if only to wait for data."""
    if max_steps is not None and step >= max_steps:
        return Over.OUT_OF_STEPS
    if step >= stop_step:
        return Over.STOP_REQUESTED
    return None if has_rows or follows else Over.OUT_OF_DATA


def after_planning(
    over: Over | None,
    *,
    has_rows: bool,
    has_generation: bool,
    needs_generation: bool,
    is_change_due: bool = False,
) -> Event:
    """Chooses what follows PLANNING. A master may need a generation though it has no rows."""
    if is_change_due:
        return Event.CHANGE_DUE
    if needs_generation and not has_generation:
        return Event.NEEDS_GENERATION
    if over:
        return Event.OVER
    if not has_rows:
        return Event.CAUGHT_UP
    return Event.NEXT_PLAN if has_generation else Event.NEEDS_GENERATION


class PeerView(Protocol):
    """What the master knows of the other tasks. See `Peers`."""

    def beat(self, task: TaskSpec) -> Beat | None: ...

    def problem(self, task: TaskSpec) -> str | None: ...

    def missing(self, members: Mapping[str, str], tasks: Sequence[TaskSpec]) -> str | None: ...


def why_not_ready(peers: PeerView, needs: Sequence[TaskSpec]) -> dict[TaskSpec, str]:
    """Gives the reason for each task that could not join a new generation now."""
    reasons = {}
    for task in needs:
        beat = peers.beat(task)
        if not beat:
            reasons[task] = peers.problem(task) or "has not started"
        elif beat.leaving:
            reasons[task] = "is stopping"
        elif task.type != "ps" and beat.state != TaskState.WAITING:
            reasons[task] = f"is {beat.state}"
    return reasons


def why_too_few(
    peers: PeerView, optional: Sequence[TaskSpec], least: int, *, awaits_all: bool, is_patient: bool
) -> dict[TaskSpec, str]:
    """Gives the reasons of the `optional` workers that are not ready, if they must be waited for.

    They must while there are fewer than the `least`, the master included. A master that
    `is_patient` also waits for those that are on their way, and one that `awaits_all` for any.
    """
    reasons = why_not_ready(peers, optional)
    if 1 + len(optional) - len(reasons) < least:
        return reasons
    coming = {task for task in reasons if (beat := peers.beat(task)) and not beat.leaving}
    return {t: why for t, why in reasons.items() if is_patient and (awaits_all or t in coming)}


class Membership:
    """Watches the tasks that one generation `needs`. Those that are `servers` hold its weights.

    `members` has each one's incarnation, so a task that restarts counts as lost. The `optional`
    workers that are no members may ask to join.
    """

    def __init__(
        self,
        generation_id: int,
        own: Beat,
        peers: PeerView,
        needs: Sequence[TaskSpec],
        servers: Sequence[TaskSpec],
        clock: Callable[[], float] = time.monotonic,
        optional: Callable[[], Sequence[TaskSpec]] = tuple,
    ) -> None:
        self._optional = optional
        # Once `fault` has seen one: why the generation should save and end, though it could go on.
        self.why_to_end = ""
        self.generation_id = generation_id
        self._peers = peers
        self._needs = needs
        self._servers = servers
        self._clock = clock
        self._stopping_since = math.inf
        self.members = {beat.task: beat.incarnation for beat in (own, *self._beats())}

    def fault(self, *, is_saving: bool) -> str | None:
        """Says why the generation cannot go on, if it cannot."""
        beats = self._beats()
        if any(beat.leaving for beat in beats):
            self._stopping_since = min(self._stopping_since, self._clock())
            self.why_to_end = "a task is stopping"
        if is_saving:
            # Workers have no part in a checkpoint.
            return self._peers.missing(self.members, self._servers)
        others = [task for task in self._optional() if task not in self._needs]
        for task in {*others} - why_not_ready(self._peers, others).keys():
            self.why_to_end = self.why_to_end or f"{task} is joining"
        is_step_slow = self._clock() - self._stopping_since > SHORT_STEP_SECS
        for beat in beats:
            if beat.leaving and is_step_slow and self._servers:
                return f"{beat.task} is stopping."
            if beat.abandoned == self.generation_id:
                return f"{beat.task} lost touch with a peer."
        return self._peers.missing(self.members, self._needs)

    def _beats(self) -> list[Beat]:
        return [beat for beat in map(self._peers.beat, self._needs) if beat]
