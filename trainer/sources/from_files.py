"""What every source that reads files has in common."""

import copy
from collections.abc import Mapping
from typing import Self

from trainer.schema import Schema
from trainer.sources import files as data_files
from trainer.sources.base import Locality, Source
from trainer.sources.cache.rows import RowCache
from trainer.sources.files import File


class FileSource(Source):
    """Its `_bind` sets `_cache`."""

    _patterns: tuple[str, ...]
    _suffixes: tuple[str, ...] = ()
    _is_split = False  # whether it has only some of its files' rows
    _cache: RowCache | None = None
    _chosen: list[File] | None = None

    def __len__(self) -> int:
        return len(self._opened())

    def _find(self) -> list[File]:
        """The files that its paths name just now."""
        return data_files.find(self._patterns, self._suffixes)

    def _over(self, files: list[File]) -> Self:
        """The same source, reading just these files, in this order."""
        other = copy.copy(self)
        other._chosen, other._cache = files, None
        return other

    def _check_continues(self, schema: Schema) -> None:
        """For training data: refuses a setting that the run's schema would silently overrule."""

    def _files(self) -> list[File]:
        return self._chosen or self._find()

    def _describe(self) -> Schema:
        raise NotImplementedError

    def _locality(self) -> Locality | None:
        return self._opened().locality()

    def _longest(self) -> Mapping[str, int]:
        return self._opened().longest

    def _opened(self) -> RowCache:
        if self._cache is None:
            self._bind(self._describe())
        assert self._cache is not None
        return self._cache
