"""Runs one task of a cluster or, with no cluster, the whole job."""

import hashlib
import os
import signal
import sys
import time

from trainer.cli import flags, startup

SHARED = (*flags.ONE_TASK, flags.METRICS_PORT)


def run() -> None:
    started = time.time()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _leave)
    text = flags.config_text()
    trainer, config = startup.trainer_from_flags(text)
    from trainer.run.settings import Invocation

    flags.serve_metrics(trainer.train_dir)
    invocation = Invocation(
        started=started,
        environ=os.environ,
        start_new_model=flags.START_NEW_MODEL.value,
        config_digest=hashlib.sha256(text.text.encode(errors="replace")).hexdigest(),
        folders=config.folders,
        operative_config=config.operative,
    )
    trainer.runner.run(invocation)


def _leave(number: int, frame: object) -> None:
    """Exits at once, since a task that has not joined its job has nothing to save.

    A container's first process would ignore a signal that it has no handler for.
    """
    sys.stderr.flush()
    os._exit(128 + number)
