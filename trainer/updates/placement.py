"""Where one generation's variables live: each group on the workers, or cut over the ps tasks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from trainer.base import memory
from trainer.base.calls import Call
from trainer.base.graphs import Session
from trainer.checkpoints import restoring
from trainer.checkpoints.checkpoint import Chain
from trainer.checkpoints.saving import Snapshot
from trainer.coordination.generation import Generation
from trainer.pipeline.plan import Position
from trainer.run.layout import Layout
from trainer.tracing.specs import VariableSpec
from trainer.updates.ledger import Ledger, empty_ring, outstanding
from trainer.updates.stale_stores import free_stale_stores, resources_of
from trainer.variables.group import Home


class Placement:
    """The variables, with the ops that save, restore and guard them. It needs no model or data.

    Build it first in a graph, and then call `open_session`. The groups that `is_served` picks live
    on the `servers`, under a ledger. The others live on this worker's `tower`.
    """

    def __init__(
        self,
        layout: Layout,
        *,
        generation_id: int,
        slots_began: Mapping[str, int],
        is_served: Callable[[VariableSpec], bool],
        servers: Sequence[str],
        tower: str,
        reservable: int,
        is_master: bool,
    ) -> None:
        self._generation_id = generation_id
        self._has_deltas = layout.layout_hash is not None
        own = Home(f"store_{layout.name}", [tower], layout.wire_dtype, reservable=reservable)
        self.ledger = Ledger(servers, generation_id) if servers else None
        self.served = dataclasses.replace(own, devices=servers, is_shared=True)
        if self.ledger:
            self.served = dataclasses.replace(self.served, permit=self.ledger.permit)
        self.store = layout.store(lambda spec: self.served if is_served(spec) else own, slots_began)
        groups = self.store.groups
        self._loaders = [g.loader() for g in groups if is_master or not g.home.is_shared]
        self._is_master = is_master
        if is_master:
            snapshots, notes = [group.snapshot() for group in groups], layout.notes(slots_began)
            self.snapshot = Snapshot(snapshots, notes, has_updates=layout.has_updates)
        self._resources = resources_of(self.served)
        self._tables = self.store.table_stats() if is_master else {}
        if self._tables:
            self._count_rows = Call([count for each in self._tables.values() for count in each])

    @property
    def restores(self) -> bool:
        """Whether this task fills any group itself. The master fills those on the ps tasks."""
        return bool(self._loaders)

    @property
    def outlives_workers(self) -> bool:
        """Whether the ps tasks hold all of the weights."""
        return all(group.home.is_shared for group in self.store.groups)

    def may_take_over(self) -> bool:
        """Whether the ps tasks may still hold the weights of an earlier generation."""
        return bool(self.ledger and self.outlives_workers and self.ledger.exists())

    def claim(self) -> None:
        """Stops any earlier master from changing the ps tasks. The master calls it first."""
        if self.ledger:
            self.ledger.claim()

    def restore(self, session: Session, chain: Chain) -> None:
        if self.ledger and self._is_master:
            self.ledger.disown()
            free_stale_stores(session, self.served, self._resources, self._generation_id)
        restoring.restore(self._loaders, chain)
        if self._has_deltas and not self.ledger:
            memory.use_huge_pages()

    def take_over(self, previous: Generation, *, exact: bool) -> Position | None:
        """Ends the previous generation, and returns where it left usable weights, if it did.

        An update that reached only some ps tasks could not be repeated in an `exact` mode.
        """
        if not (self.ledger and self.may_take_over()):
            return None
        self.ledger.pause()
        states = self.ledger.states()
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

    def table_stats(self) -> dict[str, dict[str, int]]:
        """Counts the rows that each keyed table has, has gained and has lost, on the master."""
        counts = [int(count) for count in self._count_rows()] if self._tables else []
        return {
            name: {"rows": rows, "added": added, "forgotten": added - rows}
            for name, rows, added in zip(self._tables, counts[::2], counts[1::2], strict=True)
        }
