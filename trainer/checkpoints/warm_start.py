"""Finds a model's variables in the checkpoint that a warm start names."""

import logging
import os
from collections.abc import Container, Mapping, Sequence

import numpy as np

from trainer import storage
from trainer.checkpoints import contents
from trainer.checkpoints.bundle import Reader, Slice, TensorInfo
from trainer.errors import ConfigError, suggestion
from trainer.schema import Schema
from trainer.warm_start import WarmStart

_log = logging.getLogger(__name__)
_OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_RUN = "state/run.json"


class Match:
    """Pairs a model's variables with a checkpoint's tensors, and reads their values.

    `sources` has the checkpoint's tensor for each of the model's variables that it supplies.
    `rows` has, for a variable whose rows are to be rearranged, the checkpoint's row for each.
    `keys` has their keys, for a keyed table that takes over the rows of a vocabulary.
    """

    def __init__(self, start: WarmStart, names: Sequence[str], reader: Reader) -> None:
        self.reader = reader
        self.sources: dict[str, TensorInfo] = {}
        self.rows: dict[str, np.ndarray] = {}
        self.keys: dict[str, np.ndarray] = {}
        self._report: dict[str, str] = {}
        saved = {name.removesuffix(_OBJECT_SUFFIX): t for name, t in reader.tensors.items()}
        for key in start.name_map:
            if not any(_covers(key, name) for name in names):
                raise ConfigError(
                    f"WarmStart.name_map has the key {key!r}, which is none of the model's "
                    f"variables, {names}." + suggestion(key, names)
                )
        for name in names:
            source = _source_name(start.name_map, name).removesuffix(_OBJECT_SUFFIX)
            wanted = any(p.search(name) for p in start.include)
            if not wanted or any(p.search(name) for p in start.exclude):
                self._report[name] = f"fresh   {name} (left out)"
            elif source in saved:
                self.sources[name] = saved[source]
                self._report[name] = f"loaded  {name}"
                if source != name:
                    self._report[name] += f" (from {source})"
            elif name in start.name_map:
                raise ConfigError(
                    f"WarmStart.name_map names {source!r}, which {reader.prefix} lacks."
                    + suggestion(source, saved)
                )
            else:
                self._report[name] = f"fresh   {name} (the checkpoint has no {source})"
        if not self.sources:
            raise ConfigError(
                f"{reader.prefix} supplies none of the model's variables, {names}. It has "
                f"{sorted(saved)}. Correct WarmStart.include, or give a WarmStart.name_map."
            )

    def confirm(self, specs: Sequence[TensorInfo], keyed_names: Container[str]) -> None:
        """Checks the shapes, and logs what is loaded and what is fresh."""
        for spec in (spec for spec in specs if spec.name in self.sources):
            source, shape = self.sources[spec.name], spec.shape
            has_keys = spec.name in self.keys or contents.is_keyed(source.name, self.reader.tensors)
            if has_keys != (spec.name in keyed_names):
                raise ConfigError(
                    f"Only one of {spec.name!r} and {source.name!r} in {self.reader.prefix} is a "
                    "keyed table, so their rows cannot be matched. Add it to WarmStart.exclude."
                )
            if has_keys:
                shape = (*source.shape[:1], *shape[1:])
            elif spec.name in self.rows:
                shape = (int(self.rows[spec.name].max()) + 1, *shape[1:])
            if source.shape != shape:
                raise ConfigError(
                    f"Variable {spec.name!r} has shape {spec.shape}, but {source.name!r} in "
                    f"{self.reader.prefix} has {source.shape}. Add it to WarmStart.exclude."
                )
        lines = (self._report.get(spec.name, f"fresh   {spec.name}") for spec in specs)
        _log.info("Warm start from %s:\n  %s", self.reader.prefix, "\n  ".join(lines))

    def schema(self) -> Schema | None:
        """How the data was encoded for these weights, if the checkpoint or its folder says."""
        stored = contents.read_schema(self.reader)
        if stored:
            return stored
        folder = os.path.dirname(self.reader.prefix)
        above = os.path.dirname(folder)
        # In a run, in that run's best/, and in an export.
        for path in (f"{folder}/{_RUN}", f"{above}/{_RUN}", f"{above}/assets.extra/schema.json"):
            saved = storage.read_json(path)
            if saved:
                return Schema.from_json(saved.get("schema", saved))
        return None

    def count_keys(self, name: str) -> int:
        return len(self.keys[name]) if name in self.keys else self.sources[name].shape[0]

    def read_keys(self, name: str, rows: range) -> np.ndarray:
        if name in self.keys:
            return self.keys[name][rows.start : rows.stop]
        return self.reader.read(
            Slice(self.reader.tensors[self.sources[name].name + contents.KEYS], rows)
        )

    def read(self, wanted: Slice) -> np.ndarray:
        source = self.sources[wanted.tensor.name]
        if wanted.tensor.name not in self.rows:
            return self.reader.read(Slice(source, wanted.rows))
        rows = self.rows[wanted.tensor.name][wanted.rows.start : wanted.rows.stop]
        values = np.empty(wanted.shape, source.dtype.as_numpy_dtype)
        for held in source.slices():
            inside = (rows >= held.rows.start) & (rows < held.rows.stop)
            if inside.any():
                values[inside] = self.reader.read(held)[rows[inside] - held.rows.start]
        return values


def _covers(key: str, name: str) -> bool:
    return name == key or (key.endswith("/") and name.startswith(key))


def _source_name(name_map: Mapping[str, str], name: str) -> str:
    key = max((key for key in name_map if _covers(key, name)), key=len, default="")
    return name_map.get(key, "") + name.removeprefix(key)
