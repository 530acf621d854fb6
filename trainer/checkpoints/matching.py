"""Finds a model's variables in the checkpoint that a warm start names."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from trainer.base import storage
from trainer.base.graphs import ConfigProto
from trainer.checkpoints.bundle import Reader, Slice, TensorInfo
from trainer.errors import ConfigError, suggestion
from trainer.warm_start import WarmStart

_log = logging.getLogger(__name__)
_OBJECT_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


@dataclasses.dataclass(frozen=True)
class Match:
    """`sources` has the checkpoint's tensor for each of the model's variables that it supplies."""

    reader: Reader
    sources: Mapping[str, TensorInfo]

    def read(self, part: Slice) -> np.ndarray:
        return self.reader.read(Slice(self.sources[part.tensor.name], part.rows))


def match(start: WarmStart, specs: Sequence[TensorInfo], config: ConfigProto) -> Match:
    """Logs what is loaded, and what is fresh."""
    reader = _open(start.checkpoint, config)
    saved = {name.removesuffix(_OBJECT_SUFFIX): t for name, t in reader.tensors.items()}
    names = [spec.name for spec in specs]
    for key in start.name_map:
        if not any(_covers(key, name) for name in names):
            raise ConfigError(
                f"WarmStart.name_map has the key {key!r}, which is none of the model's "
                f"variables, {names}." + suggestion(key, names)
            )
    sources, report = {}, []
    for spec in specs:
        source = _source_name(start.name_map, spec.name).removesuffix(_OBJECT_SUFFIX)
        wanted = any(p.search(spec.name) for p in start.include)
        if not wanted or any(p.search(spec.name) for p in start.exclude):
            report.append(f"fresh   {spec.name} (left out)")
        elif source not in saved:
            if spec.name in start.name_map:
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
            sources[spec.name] = saved[source]
            report.append(f"loaded  {spec.name}" + f" (from {source})" * (source != spec.name))
    if not sources:
        raise ConfigError(
            f"{reader.prefix} supplies none of the model's variables, {names}. It has "
            f"{sorted(saved)}. Correct WarmStart.include, or give a WarmStart.name_map."
        )
    _log.info("Warm start from %s:\n  %s", reader.prefix, "\n  ".join(report))
    return Match(reader, sources)


def _covers(key: str, name: str) -> bool:
    return name == key or (key.endswith("/") and name.startswith(key))


def _source_name(name_map: Mapping[str, str], name: str) -> str:
    key = max((key for key in name_map if _covers(key, name)), key=len, default="")
    return name_map.get(key, "") + name.removeprefix(key)


def _open(path: str, config: ConfigProto) -> Reader:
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
