"""What the master and the workers share: running one generation, and judging how it ended."""

import contextlib
import dataclasses
import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from trainer import hooks, loop
from trainer.cluster import TaskSpec
from trainer.coordination.member import Member
from trainer.coordination.work import Interrupted, Work
from trainer.errors import PeerLost, TrainerError
from trainer.sessions import Driver
from trainer.updates.base import Updates

T = TypeVar("T")
_log = logging.getLogger(__name__)

# A call can fail a moment before a heartbeat or a probe shows which peer is gone.
_DIAGNOSIS_SECS = 2.0
_MOST_FRUITLESS_ATTEMPTS = 20
_LOST_PEER_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnavailableError,
)


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How this task reaches TensorFlow. `towers` are its compute devices."""

    rule: Any
    config: Any
    target: str
    device: str
    towers: Sequence[str]

    @contextlib.contextmanager
    def graph(self, seed: int) -> Iterator[tf.Graph]:
        graph = tf.Graph()
        graph.seed = seed
        with graph.as_default(), tf.device(self.device):
            yield graph


class Attempts:
    """Runs work that a peer's fault may interrupt, and bounds how often that may happen in vain."""

    def __init__(self, member: Member, runtime: Runtime) -> None:
        self._member = member
        self._runtime = runtime
        self._last: Work[Any] | None = None
        self._fruitless = 0
        self._step: int | None = None

    def run(
        self,
        action: Callable[[Work[T]], T],
        trouble: Callable[[], str | None],
        linger: Callable[[], bool] = lambda: False,
    ) -> T:
        if self._last:
            # Calls that were stuck on a peer end soon after it is back.
            self._last.done.wait(_DIAGNOSIS_SECS)
        self._last = work = Work("attempt", action)
        try:
            return self._member.supervise(work, trouble, linger)
        except tf.errors.OpError as error:
            raise self._diagnose(error, trouble) from None

    def recover(self, reason: Interrupted) -> None:
        """Returns if this process can try again."""
        member = self._member
        if member.signal:
            raise member.stopped()
        step = member.heartbeat.beat.step
        self._fruitless, self._step = (self._fruitless + 1) * (step == self._step), step
        if not self._runtime.rule.recovers_in_place or self._fruitless > _MOST_FRUITLESS_ATTEMPTS:
            raise PeerLost(f"{reason} Restart this task, and the job will go on.")
        _log.warning("%s Recovering.", reason)

    def _diagnose(self, error: Any, trouble: Callable[[], str | None]) -> Exception:
        if not self._member.topology.is_distributed:
            return failure(error)
        deadline = time.monotonic() + _DIAGNOSIS_SECS
        while time.monotonic() < deadline:
            self._member.pause()
            if reason := trouble():
                return Interrupted(reason)
        if isinstance(error, _LOST_PEER_ERRORS):
            return Interrupted(f"A call to another task failed: {_gist(error)}.")
        return failure(error)


def failure(error: Any) -> TrainerError:
    return TrainerError(f"TensorFlow raised {type(error).__name__}: {_gist(error)}")


def _gist(error: Any) -> str:
    """The message, without the stack at which the op was built."""
    text = re.sub(r"(?s)^.*?Detected at node.*?\nNode: '[^\n]*'\n", "", error.message)
    text = re.split(r"\n\s*(?:Original stack trace|Additional GRPC error)", text)[0]
    return " ".join(text.replace("Graph execution error:", "").split())


def missing_member(
    member: Member, members: Mapping[str, str], tasks: Sequence[TaskSpec]
) -> str | None:
    """Why one of `tasks` can no longer play its part in the generation that has these members."""
    for task in tasks:
        beat = member.peers.beat(task)
        if beat is None:
            return f"{member.topology.name(task)} {member.peers.problem(task)}."
        if beat.incarnation != members.get(str(task)):
            return f"{member.topology.name(task)} has restarted."
    return None


def take_steps(
    updates: Updates, driver: Driver, observers: Sequence[loop.Observer], end: Callable[[], int]
) -> None:
    """Runs the loop. A reader's error takes the place of the closed queue that it causes."""
    try:
        loop.train(updates, driver, observers, end)
    except tf.errors.OpError:
        if not updates.feeder.error:
            raise
    if updates.feeder.error:
        raise updates.feeder.error


class StepHooks(loop.Observer):
    """Reports steps to the heartbeat, and to the user's hooks."""

    def __init__(
        self, member: Member, updates: Updates, attempt: Work[Any], stop: Callable[[int], None]
    ) -> None:
        self._member = member
        self._updates = updates
        self._attempt = attempt
        self._stop = stop
        self._hooks = [
            (hook, loop.Every(updates.step, getattr(hook, "every_steps", 1), None))
            for hook in member.settings.hooks
            if hooks.defines(hook, "after_step")
        ]
        self._loss = math.nan

    def limit(self, step: int) -> int | None:
        return min((every.next_step or 0 for _, every in self._hooks), default=None)

    def after(self, tick: loop.Tick) -> None:
        self._attempt.check()
        if not tick.batches:
            return
        self._member.heartbeat.note(state="training", step=tick.step)
        for hook, every in self._hooks:
            if every.is_due(tick.step):
                every.restart(tick.step)
                report = hooks.Report(
                    step=tick.step,
                    examples=self._updates.examples(tick.step),
                    loss=tick.loss,
                    is_master=self._member.topology.is_master,
                    _stop=lambda: self._stop(tick.step),
                )
                hook.after_step(report)
