"""The interface of data that grows: list what is new, and open a part."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from trainer.errors import DataError, TrainerError
from trainer.sources.base import SourceLike
from trainer.sources.findings import Findings

Json: TypeAlias = Mapping[str, "Json"] | Sequence["Json"] | str | float | bool | None


@dataclasses.dataclass(frozen=True)
class Part:
    """Rows that are shuffled and trained together.

    No other part of the run has its `name`. `contents` is whatever else `open_part` needs to find
    the same rows again, as plain JSON values. Both are saved with the run. A taken part
    `is_set_aside` if a gate has rejected it or it was rolled back, so that it is not trained.
    """

    name: str
    contents: Json = None
    is_set_aside: bool = dataclasses.field(default=False, compare=False)


class Decoded(NamedTuple):
    """What opening a part has shown, and the row digests of any files that are for evaluation."""

    findings: Findings
    evaluated_rows: Collection[int]


class GrowingSource:
    """Data that comes in parts. Subclass it, and define `new_parts` and `open_part`.

    The trainer takes the parts in order, records each before it trains on it, and resumes in the
    middle of one. The other methods have defaults that suit most sources.
    """

    # Whether a split source keeps rows for evaluation, of only the run's first part. With None, it
    # does so of every part.
    may_hold_out: bool | None = None

    def new_parts(self, taken: Sequence[Part]) -> Sequence[Part]:
        """Lists all the complete parts that follow those which the run has `taken`, oldest first.

        It may be asked again about the same ones, so it must not remember what it has answered.
        """
        raise NotImplementedError

    def open_part(self, part: Part) -> SourceLike:
        """Returns a source of a part's rows: the same rows in the same order, on every task."""
        raise NotImplementedError

    def begin_at(self, earlier: Json) -> Json:
        """Says where a new run begins, if that depends on when it is asked.

        The run keeps the answer until it has a part, and gives it back as `earlier` on a restart.
        """
        return None

    def unfinished(self) -> list[str]:
        """Names the data that the last `new_parts` left out, because it is still being written."""
        return []

    def admit(
        self, part: Part, taken: Sequence[Part], decode: Callable[[Part], Decoded]
    ) -> Part | None:
        """Decides on a new part when its turn comes: gives it back, skips it or raises DataError.

        The part that it gives has the rows of the last one that it had decoded.
        """
        if any(earlier.name == part.name and not earlier.is_set_aside for earlier in taken):
            raise DataError(
                f"{type(self).__name__}.new_parts gave the part {part.name!r} again, with other "
                "contents. Give new rows a part of their own, under a new name."
            )
        decode(part)
        return part

    def updated(self, taken: Sequence[Part]) -> Mapping[int, Json]:
        """Gives new `contents` for any taken parts, by their numbers, as when a file has moved."""
        return {}

    def is_given_up(self, part: Part) -> bool:
        """Whether the user has said to go on without the rest of a part whose rows are gone."""
        return False

    def reconsider(self) -> None:
        """Is told that a taken part has been set aside. Otherwise `taken` only grows."""

    def rows_waiting(self) -> int:
        """About how many rows follow the last part that it admitted. Any thread may ask."""
        return 0

    def listing(self) -> str | None:
        """A digest that changes when there is new data. With None, only the master can tell."""
        return None


class SinglePart(GrowingSource):
    """A source that does not grow, as one that has a single part."""

    def __init__(self, source: SourceLike) -> None:
        self._source = source

    def new_parts(self, taken: Sequence[Part]) -> Sequence[Part]:
        return [] if taken else [Part(type(self._source).__name__)]

    def open_part(self, part: Part) -> SourceLike:
        return self._source

    def listing(self) -> str:
        return ""


@contextlib.contextmanager
def calling(source: GrowingSource, method: str) -> Iterator[None]:
    """Turns whatever a source raises into a DataError that names it."""
    try:
        yield
    except TrainerError:
        raise
    except Exception as error:
        raise DataError(
            f"{type(source).__name__}.{method} failed: {type(error).__name__}: {error}. Repair the "
            "data or the source, then run again to resume."
        ) from error


def digest_of(value: Json) -> str:
    text = json.dumps(value, sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
