"""What decides when a job ends. A finished run goes on once the reason for its end has changed."""

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence

from trainer.base.criterion import Criterion
from trainer.run.plateau import FIXED_EPOCHS, Plateau


class Ending:
    """Make it before any hook has run, since a hook may change its own fields."""

    def __init__(self, goal: Mapping[str, int | None], hooks: Sequence[object]) -> None:
        self.goal = dict(goal)
        self._descriptions = {id(hook): _described(hook) for hook in hooks}
        self._is_open = any(isinstance(hook, Plateau) for hook in hooks)

    def describe(self, hook: object) -> str:
        return self._descriptions[id(hook)]

    def is_met_by(self, goal: Mapping[str, int | None]) -> bool:
        """With no target, nothing more is asked of a run that has had its fixed epochs."""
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
    """Its class, and those of its constructor's arguments that it keeps under their names."""
    names = inspect.signature(type(hook).__init__).parameters
    kept = {name: getattr(hook, name, getattr(hook, f"_{name}", None)) for name in names}
    plain = json.dumps(kept, skipkeys=True, default=_named)
    return f"{type(hook).__name__}({plain})"


def _named(value: object) -> str:
    return value.name if isinstance(value, Criterion) else type(value).__name__
