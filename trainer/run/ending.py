"""What decides when a job ends. A finished run goes on once the reason for its end has changed."""

import inspect
from collections.abc import Iterable, Mapping


class Ending:
    """Make it before any hook has run, since a hook may change its own fields."""

    def __init__(self, goal: Mapping[str, int | None], hooks: Iterable[object]) -> None:
        self.goal = dict(goal)
        self._descriptions = {id(hook): _described(hook) for hook in hooks}

    def describe(self, hook: object) -> str:
        return self._descriptions[id(hook)]

    def has(self, hooks: Iterable[str]) -> bool:
        """Whether all of these are still there, unchanged. Format 1 has their classes alone."""
        known = self._descriptions.values()
        return set(hooks) <= {*known, *(text.partition("(")[0] for text in known)}


def _described(hook: object) -> str:
    """Its class, and those of its constructor's plain arguments that it keeps under their names."""
    names = inspect.signature(type(hook).__init__).parameters
    kept = {name: getattr(hook, name, getattr(hook, f"_{name}", None)) for name in names}
    plain = [f"{n}={v!r}" for n, v in kept.items() if isinstance(v, bool | int | float | str)]
    return f"{type(hook).__name__}({', '.join(plain)})"
