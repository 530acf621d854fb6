"""Says which optimizer trains each variable, and since when."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

from trainer.checkpoints.checkpoint import Chain
from trainer.errors import ConfigError
from trainer.optimizers import Adagrad, Optimizer, Slot
from trainer.tracing.specs import LARGE_BYTES, Kind, Optimization, VariableSpec
from trainer.tracing.update_graph import TracedOptimizer, UpdateGraph


class OptimizerAssignment:
    """Each trained variable's optimizer and slots. The first pattern to match its name decides.

    A traced optimizer gives each variable a rule, or else leaves it to the rest of one of the
    `updates`. `specs` are the given ones, except that a table is dense in that case.
    """

    def __init__(
        self, specs: Sequence[VariableSpec], optimizers: Mapping[re.Pattern[str], Optimizer]
    ) -> None:
        trained = [spec for spec in specs if spec.kind is Kind.TRAINED]
        self.patterns = _match([spec.name for spec in trained], optimizers)
        self._optimizers = {name: optimizers[pattern] for name, pattern in self.patterns.items()}
        self.warnings: list[str] = []
        self.updates: list[UpdateGraph] = []
        changed: dict[str, VariableSpec] = {}
        for optimizer in dict.fromkeys(optimizers.values()):
            own = [spec for spec in trained if self._optimizers.get(spec.name) is optimizer]
            if isinstance(optimizer, TracedOptimizer):
                changed |= self._trace(optimizer, own)
        self.specs = [changed.get(spec.name, spec) for spec in specs]
        self.slots: dict[str, list[Slot]] = {}
        for spec in (spec for spec in self.specs if spec.name in self._optimizers):
            optimizer = self._optimizers[spec.name]
            if spec.keying and not optimizer.lazy:
                raise _not_lazy(spec)
            self.slots[spec.name] = optimizer.slots_for(
                is_embedding=spec.is_embedding and not spec.l2
            )
        self._check_row_wise(
            [s.name for s in self.specs if s.is_embedding and s.name in self.slots and not s.l2]
        )
        self._check_slot_names()

    def slots_began(self, chain: Chain) -> dict[str, int]:
        """The step at which each variable's slots began, in a run that resumes from `chain`.

        Slots that it lacks begin at its step.
        """
        began, step = chain.slots_began, chain.step
        for name, slots in self.slots.items():
            if step and not all(slot.name_for(name) in chain.tip.tensors for slot in slots):
                began[name] = step
        return began

    def optimizations(self, slots_began: Mapping[str, int]) -> dict[str, Optimization]:
        return {n: Optimization(o, slots_began.get(n)) for n, o in self._optimizers.items()}

    def _trace(
        self, optimizer: TracedOptimizer, specs: Sequence[VariableSpec]
    ) -> dict[str, VariableSpec]:
        """Gives the variables their rules, and returns them. The update applies any constraint."""
        update = optimizer.trace(specs)
        self.updates.append(update)
        changed = {}
        for spec in specs:
            changed[spec.name] = dataclasses.replace(spec, constraint=None)
            if spec.name in update.rules:
                self._optimizers[spec.name] = update.rules[spec.name]
                continue
            if spec.keying:
                raise _not_lazy(spec)
            del self._optimizers[spec.name]
            changed[spec.name] = dataclasses.replace(changed[spec.name], is_embedding=False)
            if spec.is_embedding and spec.bytes >= LARGE_BYTES:
                self.warnings.append(
                    f"The optimizer needs all of {spec.name!r} at once, as clipping by a norm "
                    f"does, so each step moves all {spec.bytes / 1e6:,.0f} MB of it. To shard it, "
                    "give it an optimizer that treats each row by itself."
                )
        return changed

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
                if not re.fullmatch(r"\w[\w/.-]*", str(slot.name)) or slot.name_for(name) in names:
                    raise ConfigError(
                        f"The optimizer's slot {slot.name!r} cannot be saved as "
                        f"{name}/{slot.name}. Name it with letters and digits, and unlike any "
                        "variable."
                    )


def _not_lazy(table: VariableSpec) -> ConfigError:
    return ConfigError(
        f"The optimizer of the keyed table {table.name!r} would change the rows that a batch does "
        "not use. Give the table one that does not, such as trainer.Adagrad or trainer.Adam."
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
