"""Rows from NumPy .npz files."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer.errors import ConfigError
from trainer.schema import Feature
from trainer.sources.archives import open_archive
from trainer.sources.cache.shards import Marked
from trainer.sources.cached import CachedSource
from trainer.sources.files import File, NoRows, Paths


class NpzSource(CachedSource):
    """Reads arrays that have one entry a row. `label` is an array's name or a list of them.

    `weight` names the rows' weights.
    `features` is a list of arrays, or a dict of feature name to array name; by default all.
    """

    _suffixes = (".npz",)

    def __init__(
        self,
        files: Paths,
        *,
        label: str | Sequence[str] | None = "label",
        weight: str | None = None,
        features: Sequence[str] | Mapping[str, str] | None = None,
        parts: str | None = None,
    ) -> None:
        super().__init__(files, parts, label, weight)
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

    def _infer(self, files: list[File], *, targets_only: bool = False) -> dict[str, Feature]:
        with open_archive(files[0]) as archive:
            targets = {name: archive.feature(name) for name in self._targets}
            if targets_only:
                return targets
            arrays = self._arrays or {name: name for name in archive.names_with_rows()}
            return {**{name: archive.feature(array) for name, array in arrays.items()}, **targets}

    def _decode(
        self, files: Sequence[File], columns: Mapping[str, Feature], notes: dict[str, Any]
    ) -> Iterator[Marked]:
        for file in files:
            with contextlib.suppress(NoRows), open_archive(file) as archive:
                for chunk in archive.chunks(columns, self._arrays or {}):
                    yield Marked(chunk, file.path)
