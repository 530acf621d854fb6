"""A parameter server: TensorFlow's server does the work, and this decides when it ends."""

import logging

from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence

_log = logging.getLogger(__name__)


def serve(presence: TaskPresence) -> None:
    master = [presence.topology.master]
    _log.info("Serving as %s.", presence.topology.name(presence.topology.task))
    presence.heartbeat.announce(state=TaskState.SERVING)
    while not presence.signal or presence.master_needs_me():
        if presence.absent(master):
            presence.wait_for(lambda: presence.absent(master))
        presence.pause()
    raise presence.stopped()
