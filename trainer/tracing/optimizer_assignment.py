"""Says which optimizer trains each variable, and since when."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from trainer.checkpoints.checkpoint import Chain
from trainer.errors import ConfigError
from trainer.optimizers import Adagrad, Optimizer, Slot
from trainer.tracing.specs import LARGE_BYTES, Kind, Optimization, VariableSpec


class OptimizerAssignment:
    """Each trained variable's optimizer and slots. The first pattern to match its name decides.

    `specs` are the given ones, except that a table is dense if its optimizer is not lazy.
    """

    def __init__(
        self, specs: Sequence[VariableSpec], optimizers: Mapping[re.Pattern[str], Optimizer]
    ) -> None:
        trained = [spec for spec in specs if spec.kind is Kind.TRAINED]
        self.patterns = _match([spec.name for spec in trained], optimizers)
        self._optimizers = {name: optimizers[pattern] for name, pattern in self.patterns.items()}
        self.specs: list[VariableSpec] = []
        self.slots: dict[str, list[Slot]] = {}
        self.warnings: list[str] = []
        for spec in specs:
            if spec.kind is Kind.TRAINED:
                optimizer = self._optimizers[spec.name]
                if spec.is_embedding and not optimizer.lazy:
                    spec = self._made_dense(spec)
                self.slots[spec.name] = optimizer.slots_for(is_embedding=spec.is_embedding)
            self.specs.append(spec)
        self._check_row_wise([spec.name for spec in trained if spec.is_embedding])
        self._check_slot_names()

    def slots_began(self, chain: Chain) -> dict[str, int]:
        """The step at which each variable's slots began, in a run that resumes from `chain`.

        Slots that it lacks begin at its step.
        """
        began, step = chain.slots_began, chain.step
        for name, slots in self.slots.items():
            if step and not all(f"{name}/{slot.name}" in chain.tip.tensors for slot in slots):
                began[name] = step
        return began

    def optimizations(self, slots_began: Mapping[str, int]) -> dict[str, Optimization]:
        return {n: Optimization(o, slots_began.get(n)) for n, o in self._optimizers.items()}

    def _made_dense(self, table: VariableSpec) -> VariableSpec:
        if table.bytes >= LARGE_BYTES:
            self.warnings.append(
                f"The model's optimizer changes every row of {table.name!r}, so each step moves "
                f"and updates all {table.bytes / 1e6:,.0f} MB of it. To shard it, and to update "
                "only the batch's rows, set Trainer.optimizer."
            )
        return dataclasses.replace(table, is_embedding=False)

    def _check_row_wise(self, tables: Sequence[str]) -> None:
        with_tables = [self._optimizers[name] for name in tables]
        for optimizer in self._optimizers.values():
            is_row_wise = isinstance(optimizer, Adagrad) and optimizer.row_wise
            if is_row_wise and optimizer not in with_tables:
                raise ConfigError(
                    "Adagrad.row_wise is for tables, and this Adagrad trains none. Remove the "
                    "setting. `python -m trainer check` counts the model's tables."
                )

    def _check_slot_names(self) -> None:
        names = {spec.name for spec in self.specs}
        for name, slots in self.slots.items():
            for slot in slots:
                if not re.fullmatch(r"\w+", str(slot.name)) or f"{name}/{slot.name}" in names:
                    raise ConfigError(
                        f"The optimizer's slot {slot.name!r} cannot be saved as "
                        f"{name}/{slot.name}. Name it with letters and digits, and unlike any "
                        "variable."
                    )


def _match(
    names: Sequence[str], patterns: Collection[re.Pattern[str]]
) -> dict[str, re.Pattern[str]]:
    """The first pattern that matches each name. Refuses a name or a pattern that is left over."""
    matched: dict[str, re.Pattern[str]] = {}
    for name in names:
        for pattern in patterns:
            if pattern.search(name):
                matched.setdefault(name, pattern)
    unmatched = [name for name in names if name not in matched]
    if unmatched:
        raise ConfigError(
            f"No pattern in Trainer.optimizer matches the variables {unmatched}. Add one, where '' "
            "matches every name, or list them in Trainer.freeze."
        )
    for pattern in patterns:
        # The pattern '' takes whatever is left, which may be nothing.
        if pattern.pattern and pattern not in matched.values():
            raise ConfigError(
                f"Trainer.optimizer's pattern {pattern.pattern!r} trains no variable. It must be "
                f"the first to match one of {list(matched)}. Correct it, move it up or remove it."
            )
    return matched
