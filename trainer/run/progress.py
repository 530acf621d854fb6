"""Where a run stands, as the master records it and as people read it."""

import dataclasses
import logging
import sys
import time
from typing import Any, NamedTuple

from trainer.run.directory import RunDir, StateFile

_log = logging.getLogger(__name__)
LINE_PREFIX = "step "
_LINE_SECS = 10.0


@dataclasses.dataclass(kw_only=True)
class Progress:
    """The contents of state/progress.json. Its sums cover every start of the run."""

    step: int = 0
    last_step: int = 0
    is_open: bool = False  # its last step is not known yet
    part: str = ""  # in words, once there are several
    parts_left: list[str] = dataclasses.field(default_factory=list)  # once the master has ended
    examples: int = 0
    loss: float | None = None
    examples_per_second: float = 0.0  # lately
    steps_per_second: float = 0.0
    restarts: int = 0
    steps_redone: int = 0
    elapsed_secs: float = 0.0
    kept_secs: float = 0.0
    idle_secs: float = 0.0  # waiting for data, which does not count as elapsed
    unsaved_secs: float = 0.0
    # Since the job last had trained all its data, and what it knows to be waiting.
    lag_secs: float = 0.0
    lag_rows: int = 0
    lag_parts: int = 0
    parts_rejected: int = 0
    export_held: bool = False  # the last one that a gate judged
    steady_examples: int = 0
    steady_secs: float = 0.0
    # The master's time in the steady state, by what it was waiting for.
    secs: dict[str, float] = dataclasses.field(default_factory=dict)
    # For each keyed table: its rows, and how many have been added and forgotten.
    tables: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    time: float = 0.0  # by the master's clock, so only a change in it means anything
    unit: str = "examples"  # what it counts as examples
    interrupted: bool = False  # the time from here to the next start counts as elapsed

    @classmethod
    def read(cls, run_dir: RunDir) -> "Progress | None":
        saved = run_dir.state(StateFile.PROGRESS).read()
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: saved[name] for name in names & saved.keys()}) if saved else None

    def write(self, run_dir: RunDir) -> None:
        saved = {**vars(self), "secs": dict(self.secs)}
        run_dir.state(StateFile.PROGRESS).write(saved, durable=False)

    @property
    def goodput(self) -> float:
        return min(self.kept_secs / self.elapsed_secs, 1.0) if self.elapsed_secs else 0.0

    def details(self) -> str:
        parts = [self.part] if self.part else []
        parts += [] if self.loss is None else [f"loss {self.loss:.4f}"]
        if self.steps_per_second:
            parts.append(f"{self.examples_per_second:,.0f} {self.unit}/s")
            left = round((self.last_step - self.step) / self.steps_per_second)
            if left > 0 and not self.is_open:
                parts.append(f"{left // 3600}:{left // 60 % 60:02d}:{left % 60:02d} left")
        return ", ".join(parts)

    def line(self) -> str:
        goal = "" if self.is_open else f" of {self.last_step:,}"
        return f"{LINE_PREFIX}{self.step:,}{goal}, {self.details()}".rstrip(", ")


class Stall(NamedTuple):
    """A task's restarts since the job last got further or waited for data, and where it was."""

    restarts: int = 0
    step: int = 0
    saved_step: int = 0
    idle_secs: float = 0.0

    def after_restart(self, run_dir: RunDir) -> "Stall":
        progress = Progress.read(run_dir) or Progress()
        now = Stall(
            1,
            max(self.step, progress.step),
            max(self.saved_step, run_dir.saved_step()),
            max(self.idle_secs, progress.idle_secs),
        )
        return now._replace(restarts=self.restarts + 1) if now[1:] == self[1:] else now


class Display:
    """A bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self) -> None:
        self.is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._next_line = 0.0

    def show(self, progress: Progress) -> None:
        if progress.loss is None or not _log.isEnabledFor(logging.INFO):
            return
        if self.is_terminal:
            self._draw(progress)
        elif time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECS
            _log.info("%s", progress.line())

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()

    def _draw(self, progress: Progress) -> None:
        import tqdm

        if self._bar is None:
            shape = "{desc}" if progress.is_open else "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm.tqdm(bar_format=shape, dynamic_ncols=True, leave=False)
        self._bar.n, self._bar.total = progress.step, max(progress.last_step, progress.step)
        self._bar.set_description_str(progress.line())


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        text = prefix + self.format(record)
        try:
            if "tqdm" in sys.modules and sys.stderr.isatty():
                sys.modules["tqdm"].tqdm.write(text, sys.stderr)
            else:
                print(text, file=sys.stderr, flush=True)
        except OSError:
            pass  # Nobody reads the messages any more, which is no reason to stop training.


def log_to_stderr() -> None:
    """Shows the trainer's messages, unless the program has given its logger a handler."""
    logger = logging.getLogger("trainer")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.propagate = False
        logger.setLevel(logger.level or logging.INFO)
