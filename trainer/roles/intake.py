"""Turns new files into the next part of a run, or says why they cannot be one yet."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from trainer.errors import DataError
from trainer.run.parts import Part
from trainer.sources.arrivals import Arrival, Arrivals, Selection
from trainer.sources.files import NoRows, some
from trainer.sources.findings import Findings

T = TypeVar("T")
_log = logging.getLogger(__name__)
# A file must stay unchanged this long. A following job asks for follow_secs, within these bounds.
_SETTLE_SECS = 3.0
_LEAST_FOLLOW_SETTLE_SECS, _MOST_FOLLOW_SETTLE_SECS = 3.0, 60.0
# How long a job that does not follow waits for that, and how often it looks meanwhile.
_PATIENCE_SECS, _LOOK_SECS = 10.0, 0.25


class Intake:
    """`obstacle` is why the next files are unusable. Only a job that follows outlives one."""

    def __init__(
        self, selection: Selection, follow_secs: float | None, parts: Sequence[Part] = ()
    ) -> None:
        self._selection, self._follow_secs = selection, follow_secs or 0.0
        self._settle_secs = _SETTLE_SECS
        if follow_secs:
            longest = _MOST_FOLLOW_SETTLE_SECS
            self._settle_secs = min(max(follow_secs, _LEAST_FOLLOW_SETTLE_SECS), longest)
        self.arrivals = Arrivals(selection, self._settle_secs, follows=bool(follow_secs))
        self.obstacle = ""
        self._greatest: dict[str, int] = {}
        self._unused: set[str] = set()
        for part in parts:
            self.arrivals.note(part.files or (), part.copies)
            self._learn(part)
        self._look()
        deadline = time.monotonic() + _PATIENCE_SECS
        while self.arrivals.unsettled and not follow_secs and time.monotonic() < deadline:
            time.sleep(_LOOK_SECS)
            self._look()
        with self.outliving():
            for glob in selection.idle_excludes():
                _log.warning("The setting exclude has %r, which matches no file.", glob)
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

    def check(self, arrival: Arrival, findings: Findings) -> None:
        """Refuses files that would harm the model, unless the user has accepted them."""
        self.arrivals.check_is_new(arrival)
        absurd = findings.absurdity(self._greatest)
        if absurd:
            files = [f for f in arrival.files if absurd.startswith(f"{f.path},")] or arrival.files
            if not self._selection.accepts(arrival, files):
                raise self.arrivals.refusal(
                    f"{absurd} One such value can undo what the model has learnt, so correct it.",
                    *(file.name for file in files),
                )

    def take(self, arrival: Arrival, part: Part) -> None:
        self.obstacle = ""
        self.arrivals.dismiss(arrival, taken=True)
        if unused := [repr(name) for name in part.unused if name not in self._unused]:
            _log.warning(
                "%s has values in %s, which the run does not train on, because its first files "
                "had none. To use that, begin a new run in another --train_dir, with "
                "Trainer.warm_start set to this one.",
                *(part.name, some(unused, 20)),
            )
        self._learn(part)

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
        """Waits until it is time to look again, and looks. `tell` gets what it is waiting for."""
        unsettled = self.arrivals.unsettled
        busy = f"{unsettled[0].path} may still be being written." if unsettled else ""
        tell(self.obstacle or busy)
        secs = min(self._follow_secs, self._settle_secs) if unsettled else self._follow_secs
        while time.monotonic() < self._looked + secs:
            check()
            time.sleep(0.05)
        check()
        self._look()

    def nothing_ready(self) -> DataError:
        busy = self.arrivals.unsettled
        cause = f"{busy[0].path} is still being written" if busy else "No file is left to train on"
        return DataError(
            f"{cause}. Run again once the data is complete, or set Trainer.follow_secs to wait."
        )

    def _learn(self, part: Part) -> None:
        self._unused.update(part.unused)
        for what, exponent in part.greatest.items():
            self._greatest[what] = max(exponent, self._greatest.get(what, exponent))

    def _look(self) -> None:
        self._looked = time.monotonic()
        with self.outliving():
            self.arrivals.look()
            if not self.arrivals:
                self.obstacle = ""
