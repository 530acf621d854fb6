"""Rows from NumPy .npz files."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.errors import ConfigError
from trainer.schema import Feature
from trainer.sources.archives import open_archive
from trainer.sources.cache.shards import Marked
from trainer.sources.cached import CachedSource
from trainer.sources.files import File, NoRows, Paths
from trainer.sources.findings import Findings

_log = logging.getLogger(__name__)


class NpzSource(CachedSource):
    """Reads arrays that have one entry a row. `label` is an array's name or a list of them.

    `weight` names the rows' weights.
    `features` is a list of arrays, or a dict of feature name to array name; by default all.
    """

    suffixes = (".npz",)

    def __init__(
        self,
        files: Paths,
        *,
        label: str | Sequence[str] | None = "label",
        weight: str | None = None,
        features: Sequence[str] | Mapping[str, str] | None = None,
        parts: str | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(files, parts, exclude, label, weight)
        arrays: Any = features
        if isinstance(features, list | tuple):
            arrays = dict(zip(map(str, features), features, strict=True))
        if arrays is not None and not (
            isinstance(arrays, Mapping) and all(isinstance(n, str) for n in arrays.values())
        ):
            raise ConfigError(
                f"NpzSource.features is {features!r}. Give a list of array names, or a dict such "
                "as {'pixels': 'x_train'}."
            )
        self._arrays: dict[str, str] | None = None if arrays is None else dict(arrays)

    def _settings(self) -> object:
        return self._arrays

    def _chosen_features(self) -> dict[str, Feature | None] | None:
        return None if self._arrays is None else dict.fromkeys(self._arrays)

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        with open_archive(files[0]) as archive:
            targets = {name: archive.feature(name) for name in self._targets}
            if targets_only:
                return targets
            if self._arrays:
                chosen = {name: archive.feature(array) for name, array in self._arrays.items()}
                return chosen | targets
            if single := archive.single_values():
                _log.info("Skipping %s in %s: one value, and not one a row.", single, files[0].path)
        # An array that only some files have is then an error, whichever of them comes first.
        features: dict[str, Feature] = {}
        for file in files:
            with open_archive(file) as archive:
                fresh = (name for name in archive.names_with_rows() if name not in features)
                features |= {name: archive.feature(name) for name in fresh}
        return features | targets

    def _decode(
        self, files: Sequence[File], columns: Mapping[str, Feature], findings: Findings
    ) -> Iterator[Marked]:
        for file in files:
            with contextlib.suppress(NoRows), open_archive(file) as archive:
                findings.add_unused(n for n in archive.names_with_rows() if n not in columns)
                for chunk in archive.chunks(columns, self._arrays or {}):
                    yield Marked(chunk, file.path)
