"""The file in which each task says that it is alive, and what it is doing.

Heartbeats go through the run's directory, not through TensorFlow, because a call to a frozen or
missing peer ignores its time-out.
"""

import contextlib
import dataclasses
import enum
import functools
import os
import pathlib
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer import storage
from trainer.errors import TrainerError
from trainer.run.directory import RunDir, StateFolder
from trainer.run.progress import Stall

_FINAL_CODES = (0, 1, 2, 3, 130)


def period_secs(run_dir: RunDir) -> float:
    # An object store takes about one write a second to each name.
    return 0.25 if storage.is_local(run_dir.path) else 2.0


class TaskState(enum.StrEnum):
    STARTING = enum.auto()
    PREPARING = enum.auto()  # opening the data and building the model
    WAITING = enum.auto()
    JOINING = enum.auto()  # building a generation's graph
    TRAINING = enum.auto()
    IDLE = enum.auto()  # waiting for data
    SERVING = enum.auto()  # a ps
    EVALUATING = enum.auto()
    SAVING = enum.auto()  # a generation's last checkpoint
    FINISHING = enum.auto()
    EXITED = enum.auto()


class Terms(NamedTuple):
    """What the master says of its job's tasks, in its heartbeat."""

    listed: Sequence[str] = ()  # in its cluster
    required: Sequence[str] = ()  # those that it cannot do without
    takes_new_workers: bool = False
    min_workers: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Beat:
    """One task's heartbeat: who it is, and what it is doing."""

    task: str
    cluster: str = ""
    is_master: bool = False
    incarnation: str = ""  # new for each process
    pid: int = 0
    host: str = ""  # the same for two processes just if their pids can be compared
    address: str = ""  # of its port
    train_dir: str = ""
    patience: float = 0.0  # the seconds of silence after which it counts as lost
    has_lock: bool = True
    restarts: int = 0
    stall: Stall = Stall()  # noqa: RUF009
    time: float = 0.0
    state: TaskState = TaskState.STARTING
    step: int | None = None
    serving: bool = False
    addresses: tuple[str, ...] = ()  # those that its connections to other tasks come from
    job_addresses: tuple[str, ...] = ()  # on the master: the `addresses` of all live tasks
    terms: Terms = Terms()  # noqa: RUF009
    reservable: int = 0  # bytes of address space, for each table that grows
    awaits: str = ""  # what holds up the data of an idle master
    record: str = ""  # the digest of the run's record, once the master has checked or written it
    saved: int = 0  # the step of the last checkpoint or delta that this master wrote
    unsaved: bool = False  # the master would save what the ps tasks hold before it left
    generation: int = 0  # the one it is training in
    trained: int = 0  # the one in which it reached `step`
    opened: int = 0  # the last one that the master has made ready to join
    abandoned: int = 0  # the last one it gave up on
    leaving: bool = False  # it has been told to stop, and waits for the master to save
    code: int | None = None  # once it has exited

    @property
    def ended_for_good(self) -> bool:
        """Whether it has exited with a code on which no scheduler restarts it."""
        return self.code in _FINAL_CODES

    @property
    def is_dead_here(self) -> bool:
        """Whether its process ran beside this one, and is gone."""
        return (
            bool(self.host) and self.host == this_host() and not os.path.exists(f"/proc/{self.pid}")
        )


@functools.cache
def this_host() -> str:
    """Names this boot of this machine, and this process's namespace of pids."""
    with contextlib.suppress(OSError):
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return ""


def read_beat(run_dir: RunDir, task: object) -> Beat | None:
    saved = run_dir.entry(StateFolder.TASKS, task).read(patient=False)
    if not saved:
        return None
    known = {f.name: saved[f.name] for f in dataclasses.fields(Beat) if f.name in saved}
    known |= {"state": TaskState(saved["state"]), "stall": Stall(*saved.get("stall", ()))}
    known |= {name: tuple(saved.get(name, ())) for name in ("addresses", "job_addresses")}
    terms = (tuple(each) if isinstance(each, list) else each for each in saved.get("terms", ()))
    known["terms"] = Terms._make([*terms] or Terms())
    return Beat(**known)


def read_beats(run_dir: RunDir) -> list[Beat]:
    read = functools.partial(read_beat, run_dir)
    return list(filter(None, storage.for_each(run_dir.path, read, run_dir.keys(StateFolder.TASKS))))


class Heartbeat:
    """Writes a task's beat from a thread of its own: regularly, and at once on `announce`."""

    def __init__(self, run_dir: RunDir, first: Beat) -> None:
        self.beat = first
        self._run_dir = run_dir
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._write()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def note(self, **fields: Any) -> None:
        with self._lock:
            if self.beat.code is None:
                self.beat = dataclasses.replace(self.beat, **fields)

    def announce(self, **fields: Any) -> None:
        self.note(**fields)
        self._changed.set()

    def end(self, code: int) -> None:
        self.announce(state=TaskState.EXITED, code=code)
        self._thread.join(5 * period_secs(self._run_dir) + 2)

    def _run(self) -> None:
        ended = False
        while not ended:
            self._changed.wait(period_secs(self._run_dir))
            self._changed.clear()
            ended = self.beat.code is not None
            # A full disk is reported by the checkpoint that meets it, and a loss by the next tick.
            with contextlib.suppress(OSError, TrainerError):
                self._write()

    def _write(self) -> None:
        beat = {**vars(self.beat), "time": time.time()}
        self._run_dir.entry(StateFolder.TASKS, self.beat.task).write(beat, durable=False)
