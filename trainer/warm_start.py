"""Starting a new run from another model's variables."""

import os
from collections.abc import Mapping, Sequence

from trainer.base import checks
from trainer.errors import ConfigError


class WarmStart:
    """Takes a new run's first values from any TensorFlow checkpoint.

    `checkpoint` is a prefix, a folder of checkpoints or a SavedModel. `include` and `exclude` are
    regular expressions searched for in the model's variable names. `name_map` goes from the
    model's names to the checkpoint's; a key that ends in "/" maps a whole scope.

    `vectors` gives keyed tables their first rows, each from a file with the columns `key` and
    `vector`. It needs no checkpoint, and takes the place of what one has for those tables.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | None = None,
        *,
        include: str | Sequence[str] = ".*",
        exclude: str | Sequence[str] = (),
        name_map: Mapping[str, str] | None = None,
        vectors: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        if not isinstance(vectors, Mapping | None):
            raise ConfigError(
                f"WarmStart.vectors is {vectors!r}. Give a file for each table's name."
            )
        self.vectors = {
            name: checks.path(f"WarmStart.vectors[{name!r}]", path)
            for name, path in (vectors or {}).items()
        }
        self.checkpoint = ""
        if checkpoint is not None or not vectors or include != ".*" or exclude or name_map:
            self.checkpoint = checks.path("WarmStart.checkpoint", checkpoint)
        self.include = checks.patterns("WarmStart.include", include)
        self.exclude = checks.patterns("WarmStart.exclude", exclude)
        if not isinstance(name_map, Mapping | None):
            raise ConfigError(f"WarmStart.name_map is {name_map!r}. Give a dict of names.")
        self.name_map = dict(name_map or {})

    def descriptions(self) -> list[str]:
        """Its settings as a text that a run stores: once with the given path, once absolute."""
        settings = {
            "include": [each.pattern for each in self.include if each.pattern != ".*"],
            "exclude": [each.pattern for each in self.exclude],
            "name_map": dict(sorted(self.name_map.items())),
            "vectors": {
                name: os.path.basename(self.vectors[name]) for name in sorted(self.vectors)
            },
        }
        choices = "".join(f", {name}={value}" for name, value in settings.items() if value)
        if not self.checkpoint:
            return [choices.removeprefix(", ")]
        paths = (self.checkpoint.rstrip("/"), os.path.abspath(self.checkpoint))
        return [path + choices for path in paths]
