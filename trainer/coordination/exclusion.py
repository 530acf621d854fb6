"""Lets a command change a run while no job is using it."""

import contextlib
from collections.abc import Iterator

from trainer import storage
from trainer.coordination import claim
from trainer.coordination.heartbeat import read_beats
from trainer.coordination.ownership import Ownership
from trainer.errors import ConfigError
from trainer.run import switch
from trainer.run.directory import RunDir


@contextlib.contextmanager
def alone(run_dir: RunDir) -> Iterator[None]:
    """Takes the master's place, or raises if any task is running. It completes a switch first."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(claim.lock(run_dir, "launcher"))
            stack.enter_context(claim.lock(run_dir, "master"))
            claim.refuse_if_alive(run_dir, read_beats(run_dir))
        except ConfigError:
            raise ConfigError(
                f"A job is running in {run_dir.path}. Stop it, and then run this command again."
            ) from None
        stack.enter_context(Ownership(run_dir, "master").taken())
        with storage.writing(run_dir.path):
            switch.complete(run_dir)
            yield


def settle(run_dir: RunDir) -> None:
    """Completes a change or a rollback that was cut short, so that the run can be read."""
    # A live master is done with it in a moment.
    if all(switch.is_under_way(run_dir) for _ in storage.pauses(1.0)):
        with alone(run_dir):
            pass
