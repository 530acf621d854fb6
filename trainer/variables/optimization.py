"""Says which optimizer trains each variable, and since when."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from trainer.checkpoints.checkpoint import Chain
from trainer.errors import ConfigError
from trainer.optimizers import Adagrad, Optimizer
from trainer.variables.specs import LARGE_BYTES, Kind, Optimization, VariableSpec


class Assignment:
    """The first pattern that matches a variable's name gives its optimizer.

    In its `specs`, a table is dense if its optimizer is not lazy.
    """

    def __init__(
        self, specs: Sequence[VariableSpec], optimizers: Mapping[re.Pattern[str], Optimizer]
    ) -> None:
        trained = [spec for spec in specs if spec.kind is Kind.TRAINED]
        self.patterns = {
            s.name: next((p for p in optimizers if p.search(s.name)), None) for s in trained
        }
        self._optimizers = {n: optimizers[p] for n, p in self.patterns.items() if p}
        if left := [name for name, pattern in self.patterns.items() if not pattern]:
            raise ConfigError(
                f"No pattern in Trainer.optimizer matches the variables {left}. Add one, where '' "
                "matches every name, or list them in Trainer.freeze."
            )
        _check_used(optimizers, self.patterns)
        densified = [s for s in trained if s.is_embedding and not self._optimizers[s.name].lazy]
        self.specs = [
            dataclasses.replace(spec, is_embedding=False) if spec in densified else spec
            for spec in specs
        ]
        self.warnings = [
            f"The model's optimizer changes every row of {spec.name!r}, so each step moves and "
            f"updates all {spec.bytes / 1e6:,.0f} MB of it. To shard it, and to update only the "
            "batch's rows, set Trainer.optimizer."
            for spec in densified
            if spec.bytes >= LARGE_BYTES
        ]
        self.slots = {
            spec.name: self._optimizers[spec.name].slots_for(is_embedding=spec.is_embedding)
            for spec in self.specs
            if spec.kind is Kind.TRAINED
        }
        with_tables = [self._optimizers[spec.name] for spec in trained if spec.is_embedding]
        for optimizer in self._optimizers.values():
            if (
                isinstance(optimizer, Adagrad)
                and optimizer.row_wise
                and optimizer not in with_tables
            ):
                raise ConfigError(
                    "Adagrad.row_wise is for tables, and this Adagrad trains none. Remove the "
                    "setting. `python -m trainer check` counts the model's tables."
                )
        names = {spec.name for spec in specs}
        for name, slot in ((name, slot) for name, slots in self.slots.items() for slot in slots):
            if not re.fullmatch(r"\w+", str(slot.name)) or f"{name}/{slot.name}" in names:
                raise ConfigError(
                    f"The optimizer's slot {slot.name!r} cannot be saved as {name}/{slot.name}. "
                    "Name it with letters and digits, and unlike any variable."
                )

    def slots_began(self, chain: Chain) -> dict[str, int]:
        """The step at which each variable's slots began. Those that a chain lacks begin now."""
        began, step = chain.slots_began, chain.step
        for name, slots in self.slots.items():
            if step and not all(f"{name}/{slot.name}" in chain.tip.tensors for slot in slots):
                began[name] = step
        return began

    def optimizations(self, slots_began: Mapping[str, int]) -> dict[str, Optimization]:
        return {n: Optimization(o, slots_began.get(n)) for n, o in self._optimizers.items()}


def _check_used(
    optimizers: Mapping[re.Pattern[str], Optimizer], patterns: Mapping[str, re.Pattern[str] | None]
) -> None:
    """Refuses a pattern that trains nothing, unless it is '', which takes whatever is left."""
    for pattern in optimizers:
        if pattern.pattern and pattern not in patterns.values():
            raise ConfigError(
                f"Trainer.optimizer's pattern {pattern.pattern!r} trains no variable. It must be "
                f"the first to match one of {list(patterns)}. Correct it, move it up or remove it."
            )
