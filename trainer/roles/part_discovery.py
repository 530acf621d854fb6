"""Asks a growing source for new parts, and opens each in its turn or says why it cannot be used."""

import collections
import contextlib
import copy
import dataclasses
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence

from trainer.errors import DataError
from trainer.run.parts import PartList, PartRecord, Standing
from trainer.sources.files import NoRows
from trainer.sources.growing import Decoded, GrowingSource, Part, calling

_log = logging.getLogger(__name__)
# How long a job that does not follow waits for unfinished data, and how often it looks meanwhile.
_PATIENCE_SECS, _LOOK_SECS = 10.0, 0.25
# A job that follows looks at least this often while some data is unfinished.
_UNFINISHED_LOOK_SECS = 60.0


class _Copies(Sequence[Part]):
    """Parts as a source gets them: copies, so that it cannot change the run's record."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int | slice) -> Part | Sequence[Part]:  # type: ignore[override]
        return copy.deepcopy(self._parts[index])


class PartDiscovery:
    """Finds the part whose turn is next: one that the run has queued, or else a new one.

    `waiting` has the parts that the source has listed, and that the run has yet to take. A job that
    follows its data outlives a part that is refused, and looks at it again later.
    """

    def __init__(self, source: GrowingSource, follow_secs: float | None, parts: PartList) -> None:
        self.source = source
        self.parts = parts
        self.waiting: collections.deque[Part] = collections.deque()
        # The source's, from just before the last look.
        self.listing: str | None = None
        self._follow_secs = follow_secs or 0.0
        self.reconsider()
        self._without_rows: list[Part] = []
        self._obstacle = ""
        self._look()
        deadline = time.monotonic() + _PATIENCE_SECS
        while source.unfinished() and not follow_secs and time.monotonic() < deadline:
            time.sleep(_LOOK_SECS)
            self._look()

    def reconsider(self) -> None:
        """Takes in a change to the `parts` other than a new one."""
        known = [
            record for record in self.parts.records if record.standing is not Standing.FORGOTTEN
        ]
        self._taken = [record.part for record in known]
        self._places = [record.place or 0 for record in known]
        self.source.reconsider()

    def first(self, decode: Callable[[Part], tuple[PartRecord, Decoded]]) -> PartRecord | None:
        """Opens the part whose turn is next. It stays first until it is taken."""
        for queued in self.parts.queue:
            try:
                record, _ = decode(queued.part)
            except NoRows as error:
                _log.warning("Skipped: %s", error)
                self.parts.put(dataclasses.replace(queued, standing=Standing.ROLLED_BACK))
                continue
            return queued.passed_to(record)
        return self._first_new(decode)

    def _first_new(self, decode: Callable[[Part], tuple[PartRecord, Decoded]]) -> PartRecord | None:
        """Opens the first waiting part that the source admits."""
        records: list[PartRecord] = []

        def decode_and_keep(part: Part) -> Decoded:
            record, decoded = decode(part)
            records.append(record)
            return decoded

        while self.waiting:
            records.clear()
            try:
                part = self.source.admit(self.waiting[0], _Copies(self._taken), decode_and_keep)
                if part and not records:
                    decode_and_keep(part)
            except NoRows as error:
                if not (self._follow_secs or self._taken or len(self.waiting) > 1):
                    raise
                _log.warning("Skipped: %s", error)
                self._without_rows.append(self.waiting[0])
                part = None
            if part:
                return dataclasses.replace(records[-1], name=part.name, contents=part.contents)
            self.waiting.popleft()
        return None

    def take(self, record: PartRecord) -> PartRecord:
        """Puts what `first` gave in line."""
        taken = self.parts.put(record)
        if record.place is None:
            self.waiting.popleft()
            self._taken.append(taken.part)
            self._places.append(taken.place or 0)
        self._obstacle = ""
        return taken

    def update_contents(self) -> None:
        """Has the source bring the contents of the taken parts up to date."""
        for index, contents in self.source.updated(_Copies(self._taken)).items():
            record = self.parts.records[self._places[index]]
            self._taken[index] = self.parts.put(dataclasses.replace(record, contents=contents)).part

    @contextlib.contextmanager
    def outliving_errors(self) -> Iterator[None]:
        """In a job that follows its data, turns a DataError into a warning."""
        try:
            yield
        except DataError as error:
            if not self._follow_secs:
                raise
            if self._obstacle != str(error):
                _log.warning("%s The job waits until that is mended or removed.", error)
            self._obstacle = str(error)

    def wait(
        self, check: Callable[[], None], on_wait: Callable[[str], None], most_secs: float = math.inf
    ) -> None:
        """Waits until it is time to look again, and looks. `on_wait` gets what holds data up."""
        secs, unfinished = self._follow_secs, self.source.unfinished()
        if unfinished:
            secs = min(secs, _UNFINISHED_LOOK_SECS)
        on_wait(
            self._obstacle or (f"{unfinished[0]} may still be being written." if unfinished else "")
        )
        deadline = min(self._looked + secs, time.monotonic() + most_secs)
        while time.monotonic() < deadline:
            check()
            time.sleep(0.05)
        check()
        self._look()

    def nothing_ready(self) -> DataError:
        unfinished = self.source.unfinished()
        cause = (
            f"{unfinished[0]} is still being written"
            if unfinished
            else "There is no data to train on"
        )
        return DataError(
            f"{cause}. Run again once the data is complete, or set Trainer.follow_secs to wait."
        )

    def list_new(self) -> list[Part]:
        """Asks the source for the parts that the run has not taken."""
        taken = {part.name: part for part in self._taken}
        with calling(self.source, "new_parts"):
            listed = map(self._as_stored, self.source.new_parts(_Copies(self._taken)))
            return [p for p in listed if taken.get(p.name) != p and p not in self._without_rows]

    def _look(self) -> None:
        self._looked = time.monotonic()
        with self.outliving_errors(), calling(self.source, "listing"):
            # A job that follows is never finished for lack of data, so it needs no listing.
            self.listing = None if self._follow_secs else self.source.listing()
            self.waiting = collections.deque(self.list_new())
            if not self.waiting:
                self._obstacle = ""

    def _as_stored(self, part: Part) -> Part:
        """The part as every other task, and every later job, will get it."""
        source = type(self.source).__name__
        if not (isinstance(part, Part) and isinstance(part.name, str) and part.name):
            raise DataError(
                f"{source}.new_parts gave {part!r}. Return a list of trainer.Part(name, contents), "
                "each with a name that is text."
            )
        try:
            return Part(part.name, json.loads(json.dumps(part.contents, allow_nan=False)))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{source}.new_parts gave {part.name!r} contents that cannot be saved: {error}. "
                "Use only text, finite numbers, lists and dicts."
            ) from None
