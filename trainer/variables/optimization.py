"""Says which optimizer trains each variable, and since when."""

import re
from collections.abc import Mapping, Sequence

from trainer.checkpoints.checkpoint import Checkpoint
from trainer.errors import ConfigError
from trainer.optimizers import Optimizer
from trainer.variables.specs import Kind, Optimization, VariableSpec


class Assignment:
    """The first pattern that matches a variable's name gives its optimizer."""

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
        self.warnings = [
            f"Trainer.optimizer's pattern {pattern.pattern!r} trains no variable."
            for pattern in optimizers
            if pattern.pattern and pattern not in self.patterns.values()
        ]
        self.slots = {
            spec.name: self._optimizers[spec.name].slots_for(is_embedding=spec.is_embedding)
            for spec in trained
        }
        names = {spec.name for spec in specs}
        for name, slot in ((name, slot) for name, slots in self.slots.items() for slot in slots):
            if not re.fullmatch(r"\w+", str(slot.name)) or f"{name}/{slot.name}" in names:
                raise ConfigError(
                    f"The optimizer's slot {slot.name!r} cannot be saved as {name}/{slot.name}. "
                    "Name it with letters and digits, and unlike any variable."
                )

    def slots_began(self, checkpoint: Checkpoint) -> dict[str, int]:
        """For training on from a checkpoint. Slots that it lacks begin at its step."""
        began, step = dict(checkpoint.slots_began), checkpoint.position.step
        for name, slots in self.slots.items():
            if step and not all(f"{name}/{slot.name}" in checkpoint.tensors for slot in slots):
                began[name] = step
        return began

    def optimizations(self, slots_began: Mapping[str, int]) -> dict[str, Optimization]:
        return {n: Optimization(o, slots_began.get(n)) for n, o in self._optimizers.items()}
