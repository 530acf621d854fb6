"""What every source that reads files has in common."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from trainer.base import checks
from trainer.errors import ConfigError, sentences
from trainer.schema import Feature, Schema
from trainer.sources import files as data_files
from trainer.sources.base import Locality, Source, SourceLike
from trainer.sources.cache import directory
from trainer.sources.cache.index import LEAST_PIECES, Index, make_index
from trainer.sources.cache.rows import RowCache, open_row_cache
from trainer.sources.cache.shards import ShardedRows
from trainer.sources.chunks import Decode
from trainer.sources.files import File, Paths
from trainer.sources.findings import Findings
from trainer.sources.growing import GrowingSource, digest_of
from trainer.sources.identity import KnownFile, identify

ACCEPT_CHANGES = (
    "To go on with that in this run, set Trainer.accept_changes = True. Otherwise restore the "
    "settings, or use another --train_dir or --start_new_model."
)


class FileSource(Source):
    """The base of sources that read files. `use_schema` must set `_cache` and `is_weighted`."""

    suffixes: tuple[str, ...] = ()
    # "train" or "eval" if it has only some of its files' rows, and the other source has the rest.
    split: str | None = None
    # Paths of evaluation data that it has been told of, whose files are never trained on.
    eval_patterns: tuple[str, ...] = ()
    _files_a_unit = 1  # how many consecutive files hold the same rows
    _cache: RowCache | ShardedRows | None = None
    is_weighted = False
    # How it is cut into shards: as a run has recorded, if it is large, or not at all.
    _index: Index | bool = False
    _chosen: list[File] | None = None

    def __init__(self, files: Paths, parts: str | None, exclude: Sequence[str]) -> None:
        name = type(self).__name__
        self.patterns = data_files.patterns(f"{name}.files", files)
        if parts is not None:
            checks.choice(f"{name}.parts", parts, ("file", "folder"))
        self.parts = parts
        self.exclude = checks.names(f"{name}.exclude", exclude)

    def __len__(self) -> int:
        return len(self.decoded())

    def find_files(self, *, required: bool = True) -> list[File]:
        """The files that its paths name just now."""
        return data_files.find(
            self.patterns, self.suffixes, required=required, exclude=self.exclude
        )

    @property
    def files(self) -> list[File]:
        """The files that it reads."""
        return self._chosen or self.find_files()

    def own_parts(self, accepted: Sequence[str], follows: bool) -> GrowingSource | None:
        """Its parts, if something other than a listing of its files says what is new."""
        return None

    def units(self, files: Sequence[File]) -> list[list[File]]:
        size = self._files_a_unit
        return [list(files[start : start + size]) for start in range(0, len(files), size)]

    def only(self, files: list[File]) -> Self:
        """The same source, reading just these files, in this order."""
        other = copy.copy(self)
        vars(other).update(_chosen=files, _cache=None)
        return other

    def arranged(self, index: Index | bool, *, holds_out: bool) -> Self:
        """The same source afresh, held to the files that it has now. See `_index`."""
        other = self.only(self.files)
        vars(other).update(_index=index, split=self.split if holds_out else None)
        return other

    def conflicts_with(self, schema: Schema, *, is_training: bool) -> Iterable[str]:
        """A sentence for each setting that a run's schema would overrule for good."""
        return ()

    def changed_columns(self, schema: Schema, *, is_training: bool) -> dict[str, str]:
        """By name, a sentence for each column that its settings add, remove or retype."""
        return {}

    def with_changed(self, schema: Schema, names: Sequence[str]) -> Schema:
        """A run's schema once these of the `changed_columns` are as its files show them."""
        raise NotImplementedError

    def applied_to(self, schema: Schema) -> Schema:
        """A run's schema, with the settings in it that may change while the run goes on."""
        return schema

    @property
    def names_its_features(self) -> bool:
        """Whether its user has chosen the features, so that any other column is no news."""
        return False

    def digest(self) -> str:
        """A digest of the contents of its files, and of which of their rows it takes."""
        return digest_of([self.split, *(file.digest for file in identify(self.files))])

    def infer_schema(self) -> Schema:
        raise NotImplementedError

    def read_locality(self) -> Locality | None:
        rows = self.decoded()
        return rows.locality() if isinstance(rows, RowCache) else None

    def decoded(self) -> RowCache | ShardedRows:
        if self._cache is None:
            self.use_schema(self.infer_schema())
        assert self._cache is not None
        return self._cache

    def _can_cut(self, file: File) -> bool:
        """Whether its decoder can begin in the middle."""
        return False

    def _open_rows(
        self,
        files: list[File],
        identity: object,
        columns: Mapping[str, Feature],
        decode: Decode,
        count: Decode | None = None,
    ) -> RowCache | ShardedRows:
        """Opens the decoded rows, whole or in shards. `count` may spare decoding them."""
        directory.clean_hourly(directory.location())
        index, units, name = self._index, self.units(files), directory.entry_name(identity)
        if index is True and (len(units) >= LEAST_PIECES or any(map(self._can_cut, files))):
            index = make_index(name, units, columns, decode, count) or False
        if isinstance(index, Index):
            return ShardedRows(name, index, units, columns, decode)
        return open_row_cache(name, columns, lambda notes: (m.chunk for m in decode(files, notes)))


def files_of(source: SourceLike, *, required: bool = True) -> list[File] | None:
    """Lists a source's files. Returns None for a source that reads none."""
    return source.find_files(required=required) if isinstance(source, FileSource) else None


def arranged(
    source: SourceLike, index: Index | bool = True, *, holds_out: bool = True
) -> SourceLike:
    """Applies `FileSource.arranged` to any source that reads files."""
    return source.arranged(index, holds_out=holds_out) if isinstance(source, FileSource) else source


def continued(
    schema: Schema,
    training: object,
    evaluation: SourceLike | None,
    *,
    accepts_changes: bool = False,
) -> Schema:
    """The schema with which a run goes on. Each setting takes effect in it, or is refused.

    If the user `accepts_changes`, the training data's other columns are left for later.
    """
    sources = [source for source in (training, evaluation) if isinstance(source, FileSource)]
    fixed = [c for s in sources for c in s.conflicts_with(schema, is_training=s is training)]
    if fixed:
        raise ConfigError(
            f"{'. '.join(dict.fromkeys(fixed))}. Restore that, or begin a new run in another "
            "--train_dir. Trainer.warm_start can carry the weights into it."
        )
    if not (accepts_changes and changed_columns(schema, training, accepts_changes=True)):
        lines = [
            line
            for source in sources
            for name, line in source.changed_columns(schema, is_training=source is training).items()
            if not _is_unexplained(schema, name)
        ]
        if lines:
            remedy = "Give the evaluation data the same." if accepts_changes else ACCEPT_CHANGES
            listed = sentences(dict.fromkeys(lines))
            raise ConfigError(f"The columns differ from the run's:{listed}\n{remedy}")
    return training.applied_to(schema) if isinstance(training, FileSource) else schema


def changed_columns(schema: Schema, training: object, *, accepts_changes: bool) -> dict[str, str]:
    """By name, a sentence for each column that a run is to change."""
    if not (accepts_changes and isinstance(training, FileSource)):
        return {}
    return training.changed_columns(schema, is_training=True)


def _is_unexplained(schema: Schema, name: str) -> bool:
    columns = schema.table.columns if schema.table else ()
    return any(column.name == name and column.is_unexplained for column in columns)


def findings_of(source: SourceLike, schema: Schema) -> Findings:
    """Returns what decoding has found, once the source has been bound."""
    if not isinstance(source, FileSource):
        return Findings()
    found = Findings.of(source.decoded().notes)
    if not found.unused:
        return found
    # A column that the user has left out, or has already asked for, is no news.
    known = {column.name for column in schema.table.columns} if schema.table else set()
    asked = source.changed_columns(schema, is_training=True)
    unused = [n for n in found.unused if n in known or not source.names_its_features]
    return dataclasses.replace(found, unused=[name for name in unused if name not in asked])


def evaluation_files(training: FileSource, evaluation: SourceLike | None) -> FileSource | None:
    """A source of the files that are only for evaluation, if the job may have some."""
    if training.eval_patterns:
        own = copy.copy(training)
        own.patterns, own.exclude = training.eval_patterns, []
        evaluation = own
    if not isinstance(evaluation, FileSource) or evaluation.split:
        return None
    paths, others = ({*map(data_files.absolute, s.patterns)} for s in (training, evaluation))
    # Given the same paths, each takes its own share of them, or the training rows are to be scored.
    is_same = paths == others and set(evaluation.exclude) <= set(training.exclude)
    return None if is_same else evaluation


def is_held_out(source: SourceLike, training: object, known: Sequence[KnownFile]) -> bool:
    """Whether its rows are a share of the training files, of which these are some."""
    if not (isinstance(source, FileSource) and source.split):
        return False
    if isinstance(training, FileSource) and training.patterns == source.patterns:
        return True
    digests = {file.digest for file in known}
    return bool(known) and not digests.isdisjoint(
        file.digest for file in identify(source.find_files())
    )
