"""Where a program's variables are, for its hooks: in a checkpoint, or in the running job."""

from collections.abc import Collection, Mapping

import numpy as np
import tensorflow as tf

from trainer.checkpoints.bundle import Reader
from trainer.errors import ConfigError
from trainer.estimator.refusal import here, refusal
from trainer.estimator.train_step import TrainStep
from trainer.roles.extension import Controls
from trainer.updates.base import Updates
from trainer.variables.traced import TracedGroup

v1 = tf.compat.v1


class SavedValues:
    """The variables in a checkpoint. What is written to them is only noted, in `changes`."""

    def __init__(self, step: TrainStep, prefix: str, counter: str) -> None:
        self._variables, self._counter = step.variables, counter
        self._reader = Reader(prefix)
        self.changes: dict[str, np.ndarray] = {}

    def check_fits(self) -> None:
        """Refuses a checkpoint that Estimator could not restore either."""
        saved = self._reader.tensors
        wanted = {v.saved_as.tensor for n, v in self._variables.items() if n != self._counter}
        faults = sorted(
            f"{each.name} is {saved[each.name].describe() if each.name in saved else 'absent'} in "
            f"the checkpoint and {each.describe()} in the model"
            for each in wanted
            if saved.get(each.name) != each
        )
        if faults:
            raise ConfigError(
                f"The model differs from the one in {self._reader.prefix}: "
                f"{'; '.join(faults[:10])}. Restore the model, or give it a new model_dir and set "
                "warm_start_from."
            )

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        known = [name for name in names if name in self._variables and name != self._counter]
        return {n: self.changes[n] if n in self.changes else self._saved(n) for n in known}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        for name in values.keys() & self._variables.keys():
            self.changes[name] = values[name]
            if name == self._counter or np.array_equal(values[name], self._saved(name)):
                del self.changes[name]

    def _saved(self, name: str) -> np.ndarray:
        return self._reader.read(self._variables[name].saved_as)


class LiveValues:
    """The variables of the job in the default graph. Set `controls` once it has a session.

    `local_variables` are this task's own.
    """

    controls: Controls

    def __init__(
        self,
        step: TrainStep,
        counter: str,
        updates: Updates,
        local_variables: Mapping[str, tf.Variable],
    ) -> None:
        self._step, self._counter = step, counter
        self._wholes: dict[str, tf.Tensor] = {}
        pull = updates.store.pull()
        for group in (each for each in updates.store.groups if not isinstance(each, TracedGroup)):
            binding = group.bind(pull)
            with tf.control_dependencies(binding.loaded):
                self._wholes |= {m.name: tf.identity(binding.value(m)) for m in group.members}
            binding.finish()
        (traced,) = (each for each in updates.store.groups if isinstance(each, TracedGroup))
        self._own = {**traced.variables, **local_variables}
        self._reads = {name: variable.read_value() for name, variable in self._own.items()}
        self._fed = {name: v1.placeholder(variable.dtype) for name, variable in self._own.items()}
        self._assign = {n: v.assign(self._fed[n], read_value=False) for n, v in self._own.items()}
        self._has_replicas = updates.replica.workers > 1 and not traced.home.is_shared

    def counts(self) -> list[int]:
        """How many batches of each worker have been trained."""
        return list(self.controls.session.run(self._reads[self._counter]))

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        parts = {n: self._step.variables[n].saved_as for n in names if n in self._step.variables}
        packed = {n: part for n, part in parts.items() if part.tensor.name in self._wholes}
        own, wholes = self.controls.session.run(
            [
                {name: self._reads[name] for name in names if name in self._reads},
                {part.tensor.name: self._wholes[part.tensor.name] for part in packed.values()},
            ]
        )
        for name, (whole, rows) in packed.items():
            own[name] = wholes[whole.name][slice(rows.start, rows.stop) if whole.shape else ()]
        slots = parts.keys() - own.keys()
        return {**own, **(self._slots(slots) if slots else {})}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        step = self._step
        for name in values.keys() & step.variables.keys():
            is_used = step.variables[name].handle.op in step.ops
            if name not in self._own or (self._has_replicas and is_used):
                raise refusal(
                    here(),
                    f"a hook that writes {name!r} once the model has been trained",
                    "A hook may write tables, slots and moving statistics only before the first "
                    "step, and in 'allreduce' any variable only then. Use warm_start_from, or "
                    "write it in the train_op.",
                )
        own = values.keys() & self._own.keys()
        feeds = {self._fed[name]: values[name] for name in own}
        self.controls.session.run([self._assign[name] for name in own], feeds)

    def _slots(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """Only a checkpoint has the slots under their own names."""
        if not self.controls.save:
            raise refusal(
                here(),
                f"a worker's hook that reads the optimizer's slot {min(names)!r}",
                "Read it on the chief alone.",
            )
        prefix = self.controls.save().base.prefix
        return SavedValues(self._step, prefix, self._counter).read(names)
