"""Turns new files into the next part of a run, or says why they cannot be one yet."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from trainer.errors import DataError
from trainer.run.settings import Settings
from trainer.sources.arrivals import Arrival, Arrivals, names_of
from trainer.sources.files import NoRows
from trainer.sources.from_files import FileSource
from trainer.sources.identity import KnownFile

T = TypeVar("T")
_log = logging.getLogger(__name__)
# A following job waits for a file to stay unchanged for follow_secs, within these bounds.
_LEAST_SETTLE_SECS, _MOST_SETTLE_SECS = 3.0, 60.0


class Intake:
    """`obstacle` is why the next files are unusable. Only a job that follows outlives one."""

    def __init__(self, settings: Settings, source: FileSource, known: Iterable[KnownFile]) -> None:
        secs = self._follow_secs = settings.follow_secs or 0.0
        self._settle_secs = secs and min(max(secs, _LEAST_SETTLE_SECS), _MOST_SETTLE_SECS)
        self.arrivals = Arrivals(source, known, self._settle_secs)
        self.obstacle = ""
        self._ignored: set[str] = set()
        self._look()
        if not (self.arrivals.listing or self.obstacle):
            _log.warning("The training data's path has no file. Check it, if some should be there.")

    def first(self, use: Callable[[Arrival], T]) -> tuple[Arrival, T] | None:
        """The first arrival that has rows, and what `use` makes of it."""
        while arrival := self.arrivals.first():
            try:
                return arrival, use(arrival)
            except NoRows as error:
                if not (self._follow_secs or self.arrivals.has_more):
                    raise
                _log.warning("Skipped: %s", error)
                self.arrivals.dismiss(arrival, taken=False)
        return None

    @contextlib.contextmanager
    def outliving(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if not self._follow_secs:
                raise
            if self.obstacle != str(error):
                _log.warning("%s The job waits until that is mended or removed.", error)
            self.obstacle = str(error)

    def wait(self, check: Callable[[], None], tell: Callable[[str], None]) -> None:
        """Until it is time to look again, which it does. `tell` gets what it is waiting for."""
        unsettled = self.arrivals.unsettled
        tell(self.obstacle or (f"{unsettled} may still be being written." if unsettled else ""))
        secs = min(self._follow_secs, self._settle_secs) if unsettled else self._follow_secs
        while time.monotonic() < self._looked + secs:
            check()
            time.sleep(0.05)
        check()
        self._look()

    def nothing_ready(self) -> DataError:
        busy = self.arrivals.unsettled
        return DataError(
            (f"{busy} is still being written" if busy else "The data has only temporary files")
            + ". Run again once that is complete, or set Trainer.follow_secs to wait."
        )

    def _look(self) -> None:
        self._looked = time.monotonic()
        with self.outliving():
            self.arrivals.look()
            self.obstacle *= bool(self.arrivals)
            if ignored := [
                file for file in self.arrivals.ignored if file.path not in self._ignored
            ]:
                _log.info("Not taken for data, by name: %s.", names_of(ignored))
            self._ignored = {file.path for file in self.arrivals.ignored}
