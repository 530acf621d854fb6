"""A parameter server: TensorFlow's server does the work, and this decides when it ends."""

import logging

from trainer.base import memory
from trainer.coordination.heartbeat import TaskState
from trainer.coordination.presence import TaskPresence
from trainer.errors import ConfigError
from trainer.storage import links

_log = logging.getLogger(__name__)


def serve(presence: TaskPresence) -> None:
    master = [presence.topology.master]
    _log.info("Serving as %s.", presence.topology.name(presence.topology.task))
    presence.heartbeat.announce(state=TaskState.SERVING)
    opened = 0
    try:
        while not presence.signal or presence.master_needs_me():
            # The master's ops open the run's directory by this name, here too.
            links.plain(presence.run_dir.path)
            if presence.absent(master):
                presence.wait_for(lambda: presence.absent(master))
            presence.pause(is_steady=True)
            beat = presence.peers.beat(*master)
            if beat and beat.opened != opened:
                opened = beat.opened
                memory.release()
                memory.use_huge_pages()
    except ConfigError:
        # Nothing is wrong with the weights, so the master will want to save them.
        while presence.master_needs_me():
            presence.watch_peers()
        raise
    raise presence.stopped()
