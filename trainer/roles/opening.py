"""Gives a new generation its weights: those that the ps tasks still hold, or a checkpoint's."""

import dataclasses
from collections.abc import Sequence

from trainer.base.graphs import Session
from trainer.base.threads import Interrupted
from trainer.checkpoints.catalog import Catalog
from trainer.checkpoints.checkpoint import Chain, Damaged
from trainer.coordination.generation import Generation
from trainer.pipeline.plan import Position
from trainer.run.parts import PartRecord
from trainer.updates.placement import Placement

_ANCESTORS_KEPT = 32


def take_over(
    placement: Placement,
    own: Generation,
    previous: Generation,
    parts: Sequence[PartRecord],
    *,
    exact: bool,
) -> tuple[Generation, Position | None]:
    """Goes on from the previous generation's weights, if they are this run's and can be trusted.

    Returns the new generation with its ancestors, and where those weights stand.
    """
    if (previous.fingerprint, previous.slots_began) != (own.fingerprint, own.slots_began):
        return own, None
    if all(part.identity != previous.part.identity for part in parts):
        return own, None
    position = placement.take_over(previous, exact=exact)
    if not position:
        return own, None
    ancestors = [previous.id, *previous.ancestors][:_ANCESTORS_KEPT]
    return dataclasses.replace(own, ancestors=ancestors), position


def restore(placement: Placement, session: Session, saved: Chain, catalog: Catalog) -> None:
    """Restores a chain. If this master wrote it, this is its first check for damage."""
    try:
        placement.restore(session, saved)
    except Damaged as error:
        if catalog.distrust():
            raise Interrupted(f"{saved.tip.prefix} was not restored.") from error
        raise
