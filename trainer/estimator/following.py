"""How a task other than the master learns, from the journal, what one call of `train` is to do."""

import enum
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import cast

import tensorflow as tf

from trainer.cluster.restarts import LAUNCH_ID_VARIABLE, replacement_secs
from trainer.cluster.topology import Topology
from trainer.coordination.heartbeat import period_secs
from trainer.errors import ConfigError, PeerLost, TrainerError
from trainer.estimator.journal import Call, Entries, Journal
from trainer.estimator.training import Request
from trainer.run.failure import Failure

_log = logging.getLogger(__name__)
# The master may evaluate for long between two calls.
_BUSY_SECS = 6 * 3600.0
_STARTUP_SECS = 300.0


class Outcome(enum.Enum):
    GOES_ON = enum.auto()
    ENDED = enum.auto()  # the master's program has
    REPLACED = enum.auto()  # the call was an abandoned program's, and the master has made another


class Following:
    """Follows the call with this `index`, for a process that `began` at that time."""

    ENDED, REPLACED = Outcome.ENDED, Outcome.REPLACED

    def __init__(
        self,
        journal: Journal,
        index: int,
        request: Request,
        topology: Topology,
        settings: Mapping[str, object],
        began: float,
    ) -> None:
        self._journal, self._index, self._topology, self._began = journal, index, topology, began
        self._asked, self._launch = (
            (request.steps, request.max_steps),
            os.environ.get(LAUNCH_ID_VARIABLE, ""),
        )
        self._patience = cast(float, settings.get("startup_timeout_secs", _STARTUP_SECS))
        self._patience += replacement_secs(os.environ)
        self._call: Call | None = None

    def await_call(self) -> Call | None:
        """The call, once the master has begun it. None if it has nothing left for this task."""
        for entries in self._looks(_BUSY_SECS if self._index else self._patience):
            self._call = call = entries.call(self._index, self._asked)
            if call and entries.is_open:
                return call if call.end is None else None
            if self._has_ended(entries) or (entries.is_open and entries.begun > self._index + 1):
                return None
            self._call = None
            if self._has_reached_max_steps():
                return None
        if entries.serial and not entries.is_open:
            _log.info("No master has come, so the program stays finished.")
            raise SystemExit(0)
        raise self._lost()

    def await_next(self) -> Outcome:
        """Waits until the master has gone on to another call, or has ended."""
        for entries in self._looks(_BUSY_SECS if self._call or self._index else self._patience):
            if self._is_replaced(entries):
                return Outcome.REPLACED
            if self._has_ended(entries):
                return Outcome.ENDED
            if entries.is_open and entries.begun > self._index + 1:
                return Outcome.GOES_ON
        if not (self._call or entries.is_open):
            return Outcome.ENDED
        raise self._lost()

    def outcome(self) -> Outcome:
        return Outcome.REPLACED if self._is_replaced(self._journal.read()) else Outcome.GOES_ON

    def is_over(self, call: Call | None = None) -> bool:
        """Whether the master has finished the call that this task last heard of, or given it up."""
        now = self._journal.read().calls.get(self._index)
        return not self._call or now != self._call or now.end is not None

    def pause(self) -> None:
        """Sleeps briefly. It raises if another task has failed."""
        run_dir = self._journal.run_dir
        time.sleep(period_secs(run_dir) / 4)
        notice = Failure.read(run_dir)
        if notice and self._topology.shares_job(notice.cluster):
            is_current = (
                notice.launch == self._launch if self._launch else notice.time > self._began
            )
            if is_current:
                kind = ConfigError if notice.code == ConfigError.exit_code else TrainerError
                raise kind(f"{notice.task} failed: {notice.message}")

    def _looks(self, secs: float) -> Iterator[Entries]:
        """Reads the journal again and again. The time counts from the last sign of training."""
        deadline, saved = time.monotonic() + secs, None
        while True:
            yield self._journal.read()
            step = self._journal.run_dir.saved_step()
            if saved not in (None, step):
                deadline = time.monotonic() + secs
            saved = step
            if time.monotonic() > deadline:
                return
            self.pause()

    def _has_ended(self, entries: Entries) -> bool:
        """Whether the program is closed, and not by an earlier run of it."""
        if entries.is_open:
            return False
        if self._launch:
            return entries.launch == self._launch
        return bool(self._call) or self._journal.age < time.time() - self._began

    def _is_replaced(self, entries: Entries) -> bool:
        now = entries.calls.get(self._index)
        is_another = now is not None and (not self._call or now.serial != self._call.serial)
        return entries.is_open and is_another and now is not None and now.end is None

    def _has_reached_max_steps(self) -> bool:
        most, path = self._asked[1], self._journal.run_dir.path
        newest = tf.train.latest_checkpoint(path) if most else None
        try:
            return bool(newest) and tf.train.load_variable(newest, "global_step") >= most
        except (ValueError, tf.errors.OpError):
            return False  # It has just been pruned.

    def _lost(self) -> PeerLost:
        return PeerLost(
            f"Gave up waiting for {self._topology.name(self._topology.master)} to call `train` in "
            f"{self._journal.run_dir.path}. Start it with the same program and the same steps, or "
            "raise Trainer.startup_timeout_secs."
        )
