"""Turns a snapshot into a published checkpoint or delta."""

from collections.abc import Callable, Collection

from trainer.base.graphs import Session
from trainer.checkpoints import bundle, deltas
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.deltas import Chain
from trainer.pipeline.plan import Position
from trainer.run.layout import Layout
from trainer.variables.saving import Writing
from trainer.variables.transfer import Snapshot


class CheckpointWriter:
    """`check` raises once the work is given up. `in_use` gives the steps that are being read."""

    def __init__(
        self,
        catalog: Catalog,
        keep: int,
        check: Callable[[], None],
        in_use: Callable[[], Collection[int]],
    ) -> None:
        self.check = check
        self._catalog = catalog
        self._keep = keep
        self._in_use = in_use

    def may_extend(self, chain: Chain, layout: Layout) -> bool:
        """An earlier generation's last write may have been published late, and pruned it."""
        is_newest = self._catalog.steps()[-1:] == [chain.base.position.step]
        return is_newest and chain.may_grow(layout.kinship)

    def write(
        self,
        session: Session,
        snapshot: Snapshot,
        position: Position,
        parent: Chain | None,
        rest: Callable[[float], None],
    ) -> Chain:
        """With a `parent`, a delta. It releases the snapshot. See Writing for `rest`."""
        catalog, step, since, notes = self._catalog, position.step, None, []
        if parent:
            since = parent.position.step
            facts = {deltas.PARENT_STEP: since, deltas.PARENT_DIGEST: parent.tip.digest}
            notes = [bundle.number(*fact) for fact in facts.items()]
        with bundle.draft(catalog.folder) as draft:
            writing = Writing(session, draft, step, since, rest)
            snapshot.write(writing, position, catalog.config, notes)
            session.run(snapshot.release)
            self.check()
            if parent:
                return parent.followed_by(catalog.publish_delta(draft, step))
            return Chain(catalog.publish(draft, step, self._keep, self._in_use()))
