"""Delta Lake tables: their live files, and their commits as data that grows."""

import itertools
import json
import logging
import os
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict, cast

from trainer import storage
from trainer.errors import ConfigError, DataError
from trainer.sources import files as data_files
from trainer.sources.delta_log import Commit, Untrained, untrained_files
from trainer.sources.files import DELTA_LOG, File, absolute, natural, some
from trainer.sources.from_files import FileSource
from trainer.sources.growing import Decoded, GrowingSource, Json, Part
from trainer.sources.identity import Gone
from trainer.sources.vetting import ABSURD, Seen

if TYPE_CHECKING:
    from deltalake import DeltaTable

_log = logging.getLogger(__name__)


class _Contents(TypedDict):
    """A part: the `files` that one `version` of the `table` added, by their names in its folder.

    Once it is taken, no rows wait that came with the versions up to `settled`.
    """

    table: str
    version: int
    files: list[str]
    settled: int


def table_at(patterns: Sequence[str]) -> str | None:
    """The folder of the Delta table that a source's paths name, if they name just one."""
    folder = absolute(os.path.expanduser(patterns[0]))
    storage.check_scheme(folder)
    is_table = len(patterns) == 1 and storage.is_folder(os.path.join(folder, DELTA_LOG, ""))
    return folder if is_table else None


def find_table_files(
    patterns: Sequence[str],
    suffixes: Sequence[str] = (),
    *,
    required: bool = True,
    exclude: Sequence[str] = (),
) -> list[File]:
    """Like `files.find`, but a Delta table gives its live files."""
    folder = table_at(patterns)
    if not folder:
        found = data_files.find(patterns, suffixes, required=required, exclude=exclude)
        data_files.refuse_logged_tables(found)
        return found
    found = _files(folder, _live_names(_open(folder)), "Restore it from a backup.")
    found = [file for file in found if not data_files.is_matched(file, exclude)]
    if required and not found:
        raise data_files.no_rows(folder)
    return found


class DeltaParts(GrowingSource):
    """The first part is the table's live rows when the run begins. Each later append is one more.

    A version that rewrites trained rows is refused, unless it is among the `accepted` or the
    source's `exclude`.
    """

    def __init__(
        self, source: FileSource, folder: str, accepted: Sequence[str], follows: bool
    ) -> None:
        if source.parts:
            raise ConfigError(
                f"{folder} is a Delta Lake table, whose parts are its appends. Remove "
                "TableSource.parts."
            )
        self.may_hold_out = not follows
        self._source, self._folder, self._accepted = source, folder, accepted
        self._table: DeltaTable | None = None
        self._commits: dict[int, Commit] = {}
        self._rewrites: set[str] = set()

    def new_parts(self, taken: Sequence[Part]) -> list[Part]:
        self._table = table = _open(self._folder, self._table)
        table_id, newest = table.metadata().id, table.version()
        if not taken:
            waiting = {
                name: Untrained(newest, newest, is_rewrite=False)
                for name in _live_names(table)
                if not self._is_excluded(newest, name)
            }
        else:
            last = _contents(taken[-1])
            if last.get("table") != table_id or last["version"] > newest:
                raise DataError(
                    f"{self._folder} is not the Delta table that the run has trained on. Restore "
                    "that, or use another --train_dir, with Trainer.warm_start set to this one."
                )
            waiting = self._untrained(taken, newest)
        self._rewrites = {_name(each.version) for each in waiting.values() if each.is_rewrite}
        by_version: dict[int, list[str]] = {}
        for name in sorted(waiting, key=natural):
            by_version.setdefault(waiting[name].version, []).append(name)
        parts, settled = [], newest
        for version, names in sorted(by_version.items(), reverse=True):
            settled = min(settled, version)
            contents = _Contents(table=table_id, version=version, files=names, settled=settled)
            parts.append(Part(_name(version), cast(Json, contents)))
            settled = min(settled, *(waiting[name].origin - 1 for name in names))
        return parts[::-1]

    def open_part(self, part: Part) -> FileSource:
        remedy = (
            f"A vacuum has taken it before {part.name} was trained in full. To go on without the "
            f"rest of that, add {part.name!r} to TableSource.exclude."
        )
        return self._source.only(_files(self._folder, _contents(part)["files"], remedy))

    def is_given_up(self, part: Part) -> bool:
        return part.name in self._source.exclude

    def admit(
        self, part: Part, taken: Sequence[Part], decode: Callable[[Part], Decoded]
    ) -> Part | None:
        def refusal(cause: str) -> DataError:
            return DataError(
                f"{cause} To leave it out, set TableSource.exclude = {[part.name]}. To train all "
                f"of it anyway, set Trainer.accept_parts = {[part.name]}."
            )

        is_accepted, seen = part.name in self._accepted, Seen.of(taken)
        if part.name in self._rewrites and not is_accepted:
            raise refusal(
                f"{self._folder} has rewritten trained rows in {part.name}, as by an update, a "
                "delete, a merge or a restore: they are now in "
                f"{some(_contents(part)['files'], 2)}."
            )
        findings = decode(part).findings
        absurd = findings.find_outlier(seen.greatest)
        if absurd and not is_accepted:
            raise refusal(f"{absurd} {ABSURD}, so correct it.")
        contents = cast(Mapping[str, Json], part.contents)
        return Part(part.name, {**contents, "seen": seen.with_part(part.name, findings)})

    def listing(self) -> str:
        table = self._table = _open(self._folder, self._table)
        return json.dumps([table.version(), *self._accepted, *self._source.exclude])

    def _untrained(self, taken: Sequence[Part], newest: int) -> dict[str, Untrained]:
        last = _contents(taken[-1])
        versions = range(last["settled"] + 1, newest + 1)
        self._commits = {v: self._commits.get(v) or self._read_commit(v) for v in versions}
        recent = itertools.takewhile(
            lambda contents: contents["version"] in versions, map(_contents, reversed(taken))
        )
        trained = {name for contents in recent for name in contents["files"]}
        waiting = untrained_files(
            self._commits,
            is_settled=lambda version, name: name in trained or self._is_excluded(version, name),
            is_gone=lambda name: not storage.exists(os.path.join(self._folder, name)),
        )
        return {name: each for name, each in waiting.items() if each.version > last["version"]}

    def _read_commit(self, version: int) -> Commit:
        try:
            commit = Commit.read(self._folder, version)
        except FileNotFoundError:
            raise DataError(
                f"{self._folder} no longer has the log of {_name(version)}, which the run has "
                "yet to read. Restore it, or use another --train_dir, with Trainer.warm_start set "
                "to this one."
            ) from None
        if commit.changes_rows and commit.removed and not commit.added:
            _log.warning(
                "%s has deleted rows in %s. Training that they have had stays, unless `rollback` "
                "undoes it.",
                self._folder,
                _name(version),
            )
        return commit

    def _is_excluded(self, version: int, name: str) -> bool:
        path, exclude = os.path.join(self._folder, name), self._source.exclude
        return _name(version) in exclude or data_files.is_matched(
            File(path, 0, (path,), name=name), exclude
        )


def _name(version: int) -> str:
    return f"version {version}"


def _contents(part: Part) -> _Contents:
    return cast(_Contents, part.contents if isinstance(part.contents, Mapping) else {})


def _open(folder: str, earlier: "DeltaTable | None" = None) -> "DeltaTable":
    """Opens the newest version, and refuses a table whose files do not simply hold its rows."""
    try:
        import deltalake
    except ImportError:
        raise ConfigError(
            f"{folder} is a Delta Lake table, which needs the extra `delta`. In the trainer's "
            "checkout, run `pip install '.[delta]'`."
        ) from None
    is_plain = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    try:
        table = earlier or deltalake.DeltaTable(
            folder, storage_options={"allow_http": "true"} if is_plain else None
        )
        table.update_incremental()
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise DataError(f"Cannot read the Delta table {folder}: {error}. Check its log.") from None
    settings = table.metadata().configuration
    unread = {
        "deletion vectors": "deletionVectors" in (table.protocol().reader_features or ()),
        "column mapping": settings.get("delta.columnMapping.mode", "none") != "none",
        "random file prefixes": settings.get("delta.randomizeFilePrefixes") == "true",
    }
    for feature in (feature for feature in unread if unread[feature]):
        raise DataError(
            f"{folder} uses Delta Lake's {feature}, which the trainer does not read. Drop that "
            "feature, or append the rows to a table without it."
        )
    for column in table.metadata().partition_columns:
        if not data_files.named_folders(f"/{column}=/file"):
            raise DataError(
                f"{folder} is partitioned by {column!r}, and a folder gives a column only if its "
                "name is letters, digits and underscores. Append the rows to a table where it is."
            )
    return table


def _live_names(table: "DeltaTable") -> list[str]:
    paths = table.get_add_actions().column("path").to_pylist()
    return sorted(map(urllib.parse.unquote, paths), key=natural)


def _files(folder: str, names: Sequence[str], remedy: str) -> list[File]:
    def file(name: str) -> File:
        try:
            return data_files.at(folder, name)
        except FileNotFoundError:
            raise Gone(f"{os.path.join(folder, name)} is gone. {remedy}") from None

    return storage.for_each(folder, file, names)
