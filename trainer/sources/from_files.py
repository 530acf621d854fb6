"""What every source that reads files has in common."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

from trainer.base import checks
from trainer.schema import Schema
from trainer.sources import files as data_files
from trainer.sources.base import Locality, Source, SourceLike
from trainer.sources.cache.rows import RowCache
from trainer.sources.files import File, Paths
from trainer.sources.identity import KnownFile, identify


class FileSource(Source):
    """Its `_bind` sets `_cache`."""

    _suffixes: tuple[str, ...] = ()
    _is_split = False  # whether it has only some of its files' rows
    _files_a_unit = 1  # how many consecutive files hold the same rows
    _cache: RowCache | None = None
    _chosen: list[File] | None = None

    def __init__(self, files: Paths, parts: str | None) -> None:
        name = type(self).__name__
        self._patterns = data_files.patterns(f"{name}.files", files)
        if parts is not None:
            checks.choice(f"{name}.parts", parts, ("file", "folder"))
        self._parts = parts

    def __len__(self) -> int:
        return len(self._opened())

    def _find(self, *, required: bool = True) -> list[File]:
        """The files that its paths name just now."""
        return data_files.find(self._patterns, self._suffixes, required=required)

    def _units(self, files: list[File]) -> list[list[File]]:
        size = self._files_a_unit
        return [files[start : start + size] for start in range(0, len(files), size)]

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


def files_of(source: SourceLike, *, required: bool = True) -> list[File] | None:
    """None for a source that does not read files, or does not tell."""
    return source._find(required=required) if isinstance(source, FileSource) else None


def over(source: SourceLike, files: list[File] | None) -> SourceLike:
    """A file source afresh, held to any such files of its own."""
    return source._over(files or source._find()) if isinstance(source, FileSource) else source


def check_continues(source: SourceLike, schema: Schema) -> None:
    if isinstance(source, FileSource):
        source._check_continues(schema)


def is_held_out(source: SourceLike, training: SourceLike, known: Sequence[KnownFile]) -> bool:
    """Whether its rows are a share of the training files, of which these are some."""
    if not (known and isinstance(source, FileSource) and source._is_split):
        return False
    if isinstance(training, FileSource) and training._patterns == source._patterns:
        return True
    digests = {file.digest for file in known}
    return not digests.isdisjoint(file.digest for file in identify(source._find()))
