"""Picks the update rule for a mode and a cluster."""

from typing import Any

from trainer import checks
from trainer.cluster import Topology
from trainer.errors import ConfigError
from trainer.updates.allreduce import AllReduce
from trainer.updates.asynchronous import Asynchronous
from trainer.updates.local import Local
from trainer.updates.synchronous import Synchronous

_RULES = {"async": Asynchronous, "sync": Synchronous, "allreduce": AllReduce}


def choose(mode: str | None, topology: Topology) -> tuple[str, Any]:
    """The rule's name and class. In one process, all modes are the same thing."""
    if mode is not None:
        checks.choice("Trainer.mode", mode, list(_RULES))
    if not topology.is_distributed:
        return "one process", Local
    mode = mode or ("async" if topology.ps else "allreduce")
    if bool(topology.ps) == (mode == "allreduce"):
        raise ConfigError(
            "Trainer.mode is 'allreduce', which uses no ps tasks. Remove them, or use 'sync'."
            if topology.ps
            else f"Trainer.mode is {mode!r}, which needs a ps task. Add one, or use 'allreduce'."
        )
    return mode, _RULES[mode]
