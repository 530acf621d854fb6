"""What decides when a job ends. A finished run goes on once the reason for its end has changed."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence

from trainer.base.criterion import Criterion
from trainer.run.plateau import FIXED_EPOCHS, Plateau


class Ending:
    """A job's targets, and its hooks as they were before any of them ran."""

    def __init__(self, goal: Mapping[str, int | None], hooks: Sequence[object]) -> None:
        self.goal = dict(goal)
        self._descriptions = {id(hook): _described(hook) for hook in hooks}
        self._is_open = any(isinstance(hook, Plateau) for hook in hooks)

    def describe(self, hook: object) -> str:
        return self._descriptions[id(hook)]

    def is_met_by(self, goal: Mapping[str, int | None]) -> bool:
        """Whether a run that finished with this `goal` has done all that is asked now."""
        is_enough = goal["max_steps"] is None and (goal["epochs"] or 0) >= FIXED_EPOCHS
        return goal == self.goal or (self._is_open and is_enough)

    def is_out_of_steps(self, step: int) -> bool:
        most = self.goal["max_steps"]
        return most is not None and step >= most

    def has(self, hooks: Iterable[str]) -> bool:
        """Whether all these hooks are still there, unchanged. A bare class name fits any of it."""
        known = self._descriptions.values()
        return set(hooks) <= {*known, *(text.partition("(")[0] for text in known)}


def _described(hook: object) -> str:
    """Describes a hook by its class, and the constructor's arguments that it keeps."""
    names = inspect.signature(type(hook).__init__).parameters
    kept = {name: getattr(hook, name, getattr(hook, f"_{name}", None)) for name in names}
    plain = json.dumps(kept, skipkeys=True, default=_named)
    return f"{type(hook).__name__}({plain})"


def _named(value: object) -> str:
    return value.name if isinstance(value, Criterion) else type(value).__name__
