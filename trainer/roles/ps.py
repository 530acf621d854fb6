"""A parameter server: TensorFlow's server does the work, and this decides when it ends."""

import logging

from trainer.coordination.member import Member

_log = logging.getLogger(__name__)


def serve(member: Member) -> None:
    master = [member.topology.master]
    _log.info("Serving as %s.", member.topology.name(member.topology.task))
    member.heartbeat.announce(state="serving")
    while not member.signal or member.master_needs_me():
        if member.absent(master):
            member.wait_for(lambda: member.absent(master))
        member.pause()
    raise member.stopped()
