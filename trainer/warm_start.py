"""Starting a new run from another model's variables."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainer import checks, storage
from trainer.checkpoints.bundle import Reader
from trainer.errors import ConfigError, suggestion
from trainer.variables.inventory import VariableSpec

_log = logging.getLogger(__name__)
_OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


class WarmStart:
    """Takes a new run's first values from any TensorFlow checkpoint. A resumed run ignores it.

    `checkpoint` is a prefix, a folder of checkpoints or a SavedModel. `include` and `exclude` are
    regular expressions searched for in the model's variable names. `name_map` goes from the
    model's names to the checkpoint's; a key that ends in "/" maps a whole scope.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        include: str | Sequence[str] = ".*",
        exclude: str | Sequence[str] = (),
        name_map: Mapping[str, str] | None = None,
    ) -> None:
        self.checkpoint = checks.path("WarmStart.checkpoint", checkpoint)
        self._include = checks.patterns("WarmStart.include", include)
        self._exclude = checks.patterns("WarmStart.exclude", exclude)
        if not isinstance(name_map, Mapping | None):
            raise ConfigError(f"WarmStart.name_map is {name_map!r}. Give a dict of names.")
        self._name_map = dict(name_map or {})

    def _match(self, specs: Sequence[VariableSpec], config: Any) -> tuple[Reader, dict[str, str]]:
        """The checkpoint, and its name for each variable that it supplies. Logs the outcome."""
        reader = self._open(config)
        saved = {name.removesuffix(_OBJECT_SUFFIX): t for name, t in reader.tensors.items()}
        names = [spec.name for spec in specs]
        for key in self._name_map:
            if not any(self._covers(key, name) for name in names):
                raise ConfigError(
                    f"WarmStart.name_map has the key {key!r}, which is none of the model's "
                    f"variables, {names}." + suggestion(key, names)
                )
        sources, report = {}, []
        for spec in specs:
            source = self._source_name(spec.name).removesuffix(_OBJECT_SUFFIX)
            wanted = any(p.search(spec.name) for p in self._include)
            if not wanted or any(p.search(spec.name) for p in self._exclude):
                report.append(f"fresh   {spec.name} (left out)")
            elif source not in saved:
                if spec.name in self._name_map:
                    raise ConfigError(
                        f"WarmStart.name_map names {source!r}, which {reader.prefix} lacks."
                        + suggestion(source, saved)
                    )
                report.append(f"fresh   {spec.name} (the checkpoint has no {source})")
            elif saved[source].shape != spec.shape:
                raise ConfigError(
                    f"Variable {spec.name!r} has shape {spec.shape}, but {source!r} in "
                    f"{reader.prefix} has {saved[source].shape}. Add it to WarmStart.exclude."
                )
            else:
                sources[spec.name] = saved[source].name
                report.append(f"loaded  {spec.name}" + f" (from {source})" * (source != spec.name))
        if not sources:
            raise ConfigError(
                f"{reader.prefix} supplies none of the model's variables, {names}. It has "
                f"{sorted(saved)}. Correct WarmStart.include, or give a WarmStart.name_map."
            )
        _log.info("Warm start from %s:\n  %s", reader.prefix, "\n  ".join(report))
        return reader, sources

    @staticmethod
    def _covers(key: str, name: str) -> bool:
        return name == key or (key.endswith("/") and name.startswith(key))

    def _source_name(self, name: str) -> str:
        keys = [key for key in self._name_map if self._covers(key, name)]
        key = max(keys, key=len, default="")
        return self._name_map.get(key, "") + name.removeprefix(key)

    def _open(self, config: Any) -> Reader:
        path = self.checkpoint
        storage.check_scheme(path)
        try:
            for prefix in (path.removesuffix(".index"), os.path.join(path, "variables/variables")):
                if storage.exists(prefix + ".index"):
                    return Reader(prefix, config)
            in_folder = storage.listdir(path) and tf.train.latest_checkpoint(path)
            return Reader(in_folder or path, config)
        except Exception as error:  # A damaged file raises anything.
            raise ConfigError(
                f"WarmStart.checkpoint, {path}, is unreadable: {getattr(error, 'message', error)}. "
                "Give a checkpoint's prefix, its folder, or a SavedModel's folder."
            ) from None
