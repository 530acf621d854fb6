"""Takes over the weights that an earlier generation left on the ps tasks."""

import secrets
from collections.abc import Sequence

from trainer.base.graphs import Session
from trainer.coordination.generation import Generation
from trainer.pipeline.plan import Position
from trainer.run.layout import Layout
from trainer.updates.ledger import Ledger, empty_ring, outstanding
from trainer.variables.transfer import Snapshot


def live_position(
    ledger: Ledger, session: Session, previous: Generation, *, exact: bool
) -> Position | None:
    """Ends the previous generation, and says where it left usable weights.

    An update that reached only some ps tasks could not be repeated in an `exact` mode.
    """
    if not ledger.exists(session):
        return None
    ledger.pause(session)
    states = ledger.states(session)
    is_torn = len({step for state in states for step in (state.step, state.begun)}) > 1
    lineage = (previous.id, *previous.ancestors)
    if any(state.generation not in lineage for state in states) or (exact and is_torn):
        return None
    # A ps that the previous generation never opened has applied none of its tickets.
    rings = [s.ring if s.generation == previous.id else empty_ring() for s in states]
    reached, skipped = outstanding(rings)
    # A cache may have shown an earlier plan of the generation than the one that it reached.
    if not previous.plan.tickets.start <= reached <= previous.plan.tickets.stop:
        return None
    return previous.plan.position(reached, skipped.tolist())


class Salvage:
    """A graph that can only save those weights. It needs no worker and no data."""

    def __init__(
        self, layout: Layout, previous: Generation, devices: Sequence[str], *, exact: bool
    ) -> None:
        self._previous = previous
        self._exact = exact
        self.ledger = Ledger(devices, secrets.randbits(62) + 1)
        store = layout.store(devices, previous.slots_began)
        self.snapshot = Snapshot(store, layout.notes, self.ledger.permit)

    def position(self, session: Session) -> Position | None:
        return live_position(self.ledger, session, self._previous, exact=self._exact)
